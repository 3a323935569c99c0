//! The commits, and a source that reads them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bson::{Bson, DateTime, rawdoc};
use dispatcher_core::machine::{Item, SourceReply, SourceRequest};
use dispatcher_core::{
    Beginning, ClusterTime, CollectionId, Coverage, DocumentId, Fault, Message, Point, Position,
    Progress, RECENT, Record, RecordRef, Replay, Scan, Stored, Survey, token_floor, token_time,
};
use uuid::Uuid;

use super::broker::SIZE_LIMIT;
use super::dice::{Dice, Mishap};

/// The time of day at which a run begins.
pub(crate) const DAWN: Duration = Duration::from_secs(1_800_000_000);
/// A token is made up to this long before its insert, unless its writer's clock is slow.
pub(crate) const TOKEN_AGE_MS: u64 = 3000;
/// A slow clock is up to this far behind.
pub(crate) const CLOCK_LAG_MS: u64 = 2 * RECENT.as_millis() as u64;

/// The stream of the commits that have no ordering key.
pub(crate) const NO_KEY: usize = usize::MAX - 1;

/// What a feed publishes. An outbox's documents are held as commits too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Feed {
    #[default]
    Commits,
    OutboxWithKeep,
    OutboxWithDelete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    Unencodable,
    /// Its last message is over the broker's limit.
    Oversized,
    /// The publisher refuses its last message.
    Unsendable,
}

impl Flaw {
    pub(crate) const ALL: [Self; 3] = [Self::Unencodable, Self::Oversized, Self::Unsendable];
}

pub(crate) struct Commit {
    pub(crate) stream: usize,
    pub(crate) parts: usize,
    pub(crate) flaw: Option<Flaw>,
    pub(crate) token: Uuid,
    pub(crate) written: Duration,
    /// Whether it shares an oplog entry with the next, so that no position lies between them.
    pub(crate) joined: bool,
    /// Whether its messages are copies of one announcement.
    pub(crate) is_barrier: bool,
    /// Whether it is no longer stored. The live history still has its insert.
    pub(crate) is_deleted: bool,
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) feed: Feed,
    pub(crate) commits: Vec<Commit>,
    /// Earlier positions have fallen off.
    pub(crate) oldest: ClusterTime,
    pub(crate) ailment: Option<Ailment>,
    /// Storage order proves nothing, as in a sharded collection.
    pub(crate) is_unordered: bool,
    /// Another collection has taken the name after this many commits.
    pub(crate) replaced_at: Option<usize>,
    /// A planted bug: the scheduler is given another key for each commit whose index this divides.
    pub(crate) misfiles_every: Option<usize>,
    pub(crate) has_substitutes: bool,
}

/// Ways for a source to open well and give nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ailment {
    ReadsFail,
    ReadsHang,
    StandsStill,
}

#[derive(Default)]
pub(crate) enum Cursor {
    #[default]
    Closed,
    Live {
        next: usize,
        at: ClusterTime,
    },
    Replay(VecDeque<Item>),
    Replaced,
}

pub(crate) fn token(made: Duration, index: usize) -> Uuid {
    Uuid::from_u128(
        token_floor(DateTime::from_millis(made.as_millis() as i64)).as_u128() + index as u128,
    )
}

/// A position's increment is the number of commits before it.
pub(crate) fn position(time: Duration, commits: usize) -> Position {
    let time = ClusterTime { seconds: (DAWN + time).as_secs() as u32, increment: commits as u32 };
    let mut position = Position::new(time, Point::Before);
    if let Some(last) = commits.checked_sub(1) {
        position
            .history
            .note_commit(DocumentId::of(&rawdoc! { "_id": last as i64 }).unwrap(), time);
    }
    position
}

pub(super) fn index_of(id: &DocumentId) -> usize {
    id.value().unwrap().as_i64().unwrap() as usize
}

#[derive(serde::Serialize, serde::Deserialize)]
struct ScanState {
    /// `None` until the scan is past the backdated commits.
    token: Option<Uuid>,
}

fn scanned_token(replay: &Replay) -> Option<Uuid> {
    replay.scan.as_ref()?.state::<ScanState>().unwrap().token
}

fn cursor_token(replay: &Replay) -> Uuid {
    scanned_token(replay).unwrap_or_else(|| replay.since.map_or(Uuid::nil(), token_floor))
}

fn replaced() -> Fault {
    Fault::fatal("the collection was replaced")
}

impl History {
    /// Whether a feed that restarts from `progress` reads this commit.
    pub(crate) fn is_owed(&self, index: usize, progress: &Progress) -> bool {
        match progress {
            Progress::Live(position) => index >= position.time.increment as usize,
            Progress::Replay(replay) if self.feed != Feed::Commits => {
                index >= replay.boundary.time.increment as usize || self.is_unscanned(index, replay)
            }
            Progress::Replay(replay) => {
                index >= replay.boundary.time.increment as usize
                    || self.commits[index].token >= cursor_token(replay)
                    || self.is_backdated(index, replay)
            }
            other => panic!("saved {other:?}"),
        }
    }

    pub(crate) fn answer(
        &self,
        cursor: &mut Cursor,
        request: SourceRequest,
        now: Duration,
        dice: &mut Dice,
    ) -> Result<SourceReply, Fault> {
        let before = std::mem::take(cursor);
        if dice.strikes(Mishap::SourceError) {
            return Err(Fault::transient("the source failed"));
        }
        let lost = || Err(Fault::position_lost("the history is gone"));
        match (request, before) {
            (SourceRequest::Survey(beginning), _) => {
                return self.survey(&beginning, now).map(SourceReply::Surveyed);
            }
            (SourceRequest::Open(from), _) if from.history.collection == CollectionId::Replaced => {
                return Err(replaced());
            }
            (SourceRequest::Open(from), _) if from.time < self.oldest => return lost(),
            (SourceRequest::Open(from), _) => {
                *cursor = Cursor::Live { next: from.time.increment as usize, at: from.time }
            }
            (SourceRequest::OpenReplay(replay), _) => {
                dice.fired.insert(if replay.scan.is_some() {
                    Mishap::ContinuedReplay
                } else {
                    Mishap::Replay
                });
                *cursor = Cursor::Replay(match self.feed {
                    Feed::Commits => self.scan(&replay, dice),
                    _ => self.scan_outbox(&replay),
                });
            }
            (SourceRequest::Read(_), Cursor::Closed) => {
                panic!("read from a source that is not open")
            }
            (SourceRequest::Read(_), _) if self.ailment == Some(Ailment::ReadsFail) => {
                return Err(Fault::transient("the read failed"));
            }
            (SourceRequest::Read(_), live @ Cursor::Live { at, .. })
                if self.ailment == Some(Ailment::StandsStill) =>
            {
                *cursor = live;
                let time = Duration::from_secs(at.seconds.into()) - DAWN;
                let same = position(time, at.increment as usize);
                return Ok(SourceReply::Read(vec![Item::Position(same)]));
            }
            (SourceRequest::Read(_), Cursor::Live { at, .. }) if at < self.oldest => return lost(),
            (SourceRequest::Read(_), Cursor::Replaced) => return Err(replaced()),
            (SourceRequest::Read(_), Cursor::Live { next, .. })
                if self.replaced_at == Some(next) =>
            {
                let mut after = position(now, next);
                (after.history.collection, *cursor) = (CollectionId::Replaced, Cursor::Replaced);
                return Ok(SourceReply::Read(vec![Item::Position(after)]));
            }
            (SourceRequest::Read(_), Cursor::Live { next, mut at }) => {
                let end = self.replaced_at.unwrap_or(self.commits.len());
                let end = end.min(next + dice.rng.usize(1..12));
                let mut items = Vec::new();
                for (index, commit) in self.commits.iter().enumerate().take(end).skip(next) {
                    items.push(self.record(index));
                    if !commit.joined {
                        items.push(Item::Position(position(commit.written, index + 1)));
                    }
                }
                if items.is_empty() {
                    items.push(Item::Position(position(now, end)));
                }
                if let Some(Item::Position(last)) = items.last() {
                    at = last.time;
                }
                *cursor = Cursor::Live { next: end, at };
                return Ok(SourceReply::Read(items));
            }
            (SourceRequest::Read(_), Cursor::Replay(mut rest)) => {
                let items = rest.drain(..rest.len().min(dice.rng.usize(1..12))).collect();
                if !rest.is_empty() {
                    *cursor = Cursor::Replay(rest);
                }
                return Ok(SourceReply::Read(items));
            }
        }
        Ok(SourceReply::Opened)
    }

    fn survey(&self, beginning: &Beginning, now: Duration) -> Result<Survey, Fault> {
        let mut survey = Survey::new(position(now, self.commits.len()));
        let recent = DateTime::from_millis((DAWN + now - RECENT).as_millis() as i64);
        survey.stored = match self.commits.iter().map(|commit| token_time(commit.token)).min() {
            None => Stored::Nothing,
            Some(oldest) if oldest < recent => Stored::Older,
            Some(_) => Stored::Recent,
        };
        if let Beginning::Lost { gap, .. } = beginning {
            survey.coverage = match gap.position.history.last_commit() {
                _ if self.replaced_at.is_some() => return Err(replaced()),
                _ if self.feed == Feed::OutboxWithDelete => Coverage::Everything,
                None => Coverage::Everything,
                Some(_) if self.is_unordered => Coverage::Unordered("it is sharded".into()),
                Some(last) => Coverage::After(last.clone()),
            };
        }
        Ok(survey)
    }

    /// Whether only the search by storage order finds this commit, and that has not ended.
    fn is_backdated(&self, index: usize, replay: &Replay) -> bool {
        scanned_token(replay).is_none()
            && replay.after.as_ref().is_some_and(|after| index > index_of(after))
            && self.commits[index].token < cursor_token(replay)
    }

    /// The backdated commits and then the rest by token, each with its waiting predecessors ahead
    /// of it.
    fn scan(&self, replay: &Replay, dice: &mut Dice) -> VecDeque<Item> {
        let stored = &self.commits[..replay.boundary.time.increment as usize];
        let progress = Progress::Replay(replay.clone());
        let mut waiting: BTreeSet<usize> =
            (0..stored.len()).filter(|index| self.is_owed(*index, &progress)).collect();
        let cursor =
            |index: usize| (!self.is_backdated(index, replay)).then_some(stored[index].token);
        let mut turns = Vec::from_iter(waiting.clone());
        turns.sort_by_key(|index| cursor(*index));
        let mut items = VecDeque::new();
        for turn in turns {
            let due =
                waiting.extract_if(..=turn, |index| stored[*index].stream == stored[turn].stream);
            items.extend(due.map(|index| self.record(index)));
            let state = ScanState { token: cursor(turn) };
            items
                .push_back(Item::Scanned(Scan::new(&state, cursor(turn).map(token_time)).unwrap()));
            if cursor(turn).is_none() {
                dice.fired.insert(Mishap::BackdatedReplay);
            }
        }
        items.push_back(Item::End);
        items
    }

    pub(super) fn record(&self, index: usize) -> Item {
        let commit = &self.commits[index];
        let message = |part: usize| {
            let flaw = commit.flaw.filter(|_| part + 1 == commit.parts);
            let size =
                if flaw == Some(Flaw::Oversized) { SIZE_LIMIT + 1 } else { 10 + index * 37 % 300 };
            Message::new(
                format!("{index}:{part}"),
                vec![u8::from(flaw == Some(Flaw::Unsendable)); size],
            )
        };
        let messages = match commit.flaw {
            Some(Flaw::Unencodable) => Err(Fault::poison("it cannot be encoded")),
            _ => Ok((0..commit.parts).map(message).collect()),
        };
        let mut record = Record::new(
            RecordRef::new(
                format!("c{index}"),
                commit.stream.to_string(),
                Bson::Int64(index as i64),
            ),
            messages,
        );
        if commit.stream == NO_KEY {
            record.reference.ordering_key = None;
        } else if self.misfiles_every.is_some_and(|nth| index.is_multiple_of(nth)) {
            record.reference.ordering_key = Some(format!("misfiled-{index}"));
        }
        record.token = (self.feed == Feed::Commits).then_some(commit.token);
        record.is_barrier = commit.is_barrier;
        record.substitute =
            self.has_substitutes.then(|| Box::new(Message::new(format!("{index}:0"), vec![0])));
        Item::Record(record)
    }
}
