//! Where a feed begins when it has no checkpoint, or a position that is lost.
//!
//! The source reports what it can prove, and the rules here choose between a replay and a halt.

use std::time::Duration;

use bson::DateTime;

use crate::{
    Coverage, Fault, Gap, Point, Position, Progress, Replay, ResumeState, Settings, Source, Start,
    Stored, Survey, token_time,
};

/// Why a feed has to choose where to begin.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Beginning {
    /// It has no checkpoint, and no choice from the operator.
    New,
    /// The operator has chosen.
    Chosen(Start),
    /// The live history no longer has its position.
    Lost {
        /// What is known of that position.
        gap: Box<Gap>,
        /// Where the window opens, if storage order finds the commits from before it.
        since: DateTime,
        /// Where the window opens if the writers' clocks are all that there is to go by.
        since_unproven: DateTime,
    },
}

impl Beginning {
    /// For a feed with no checkpoint.
    pub fn new_feed(start: Start) -> Self {
        if start == Start::Auto { Self::New } else { Self::Chosen(start) }
    }

    /// For a feed that cannot go on from `state`.
    pub fn after_loss(state: &ResumeState, lookback: Duration) -> Self {
        let position = match &state.progress {
            Progress::Live(position) => position.clone(),
            Progress::Lost { time } => Position::new(*time, Point::Before),
            Progress::Replay(replay) => return Self::repeating(replay),
        };
        let lookback = i64::try_from(lookback.as_millis()).unwrap_or(i64::MAX);
        let before =
            |time: DateTime| time.saturating_add_millis(-lookback).max(DateTime::from_millis(0));
        // A token is made before its insert, and by another clock, so both times count.
        let time = position.time.to_datetime();
        let earlier = state.last_token.map_or(time, |token| token_time(token).min(time));
        // With no position, the Node tool may have been catching up in the order of tokens.
        let since = if matches!(state.progress, Progress::Live(_)) { time } else { earlier };
        let gap = Box::new(Gap::new(position, state.last_token));
        Self::Lost { gap, since: before(since), since_unproven: before(earlier) }
    }

    /// Asks the source what [`decide`](Self::decide) needs to know. It changes nothing.
    pub async fn survey(&self, source: &mut impl Source) -> Result<Survey, Fault> {
        match self {
            Self::New => source.survey(None).await,
            Self::Chosen(_) => source.now().await.map(Survey::new),
            Self::Lost { gap, .. } => source.survey(Some(gap)).await,
        }
    }

    /// Where the feed begins, or the halt that gives the operator the choices.
    pub fn decide(&self, survey: Survey, settings: &Settings) -> Result<Progress, Fault> {
        let Survey { mut now, stored, coverage } = survey;
        let noun = settings.records.noun();
        let (gap, since, since_unproven) = match (self, stored) {
            (Self::Chosen(start), _) => return Ok(Progress::starting(*start, now)),
            (Self::New, Stored::Nothing) => return Ok(Progress::Live(now)),
            (Self::New, Stored::Recent) => return Ok(Progress::Replay(Replay::new(now, None))),
            (Self::New, Stored::Older) => return Err(start_needed(noun)),
            (Self::Lost { gap, since, since_unproven }, _) => (gap, *since, *since_unproven),
        };
        now.history.skipped_through.clone_from(&gap.position.history.skipped_through);
        let mut replay = Replay::new(now, Some(since_unproven));
        match coverage {
            Coverage::Window => {}
            Coverage::After(commit) => (replay.since, replay.after) = (Some(since), Some(commit)),
            Coverage::Everything => replay.since = None,
            _ if settings.accept_replay_window => {}
            Coverage::Unordered(_) if stored != Stored::Older => replay.since = None,
            Coverage::Unordered(why) | Coverage::Unidentified(why) => {
                return Err(replay_unproven(gap, &why, noun));
            }
        }
        Ok(Progress::Replay(replay))
    }

    /// The scan's own history is gone, so nothing that it has passed can be trusted.
    fn repeating(replay: &Replay) -> Self {
        let Some(since) = replay.since else { return Self::Chosen(Start::Beginning) };
        let Some(after) = replay.after.clone() else { return Self::Chosen(Start::Time(since)) };
        let mut position = replay.boundary.clone();
        position.time = crate::ClusterTime::of_datetime(since);
        position.history.commits = None;
        position.history.note_commit(after, crate::ClusterTime::default());
        Self::Lost { gap: Box::new(Gap::new(position, None)), since, since_unproven: since }
    }
}

fn start_needed(noun: &str) -> Fault {
    Fault::fatal(format!(
        "the feed has no checkpoint, and its collection holds {noun}s that are over an hour old \
         or have no time"
    ))
    .with_fix(
        "set start = \"beginning\" to send them all, start = \"now\" to skip them, or start = \
         \"2025-03-01T12:00:00Z\" to send those from that time on; the flag is --start",
    )
    .with_summary("it has no checkpoint, and needs the setting start")
}

fn replay_unproven(gap: &Gap, why: &str, noun: &str) -> Fault {
    let time = gap.position.time.to_datetime().try_to_rfc3339_string().unwrap_or_default();
    Fault::fatal(format!(
        "the position at {time} is lost, and a replay from there cannot be shown to be complete: \
         {why}"
    ))
    .with_fix(format!(
        "to send everything, run `dispatcherd checkpoint reset --to beginning`; to send only the \
         {noun}s dated from shortly before that time, set replay_lookback, such as \"5m\", which \
         misses a {noun} if its writer's clock was further behind than that"
    ))
    .with_summary("its position is lost, and a replay cannot be shown to be complete")
}
