//! The commits, and a source that reads them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bson::{Bson, DateTime};
use dispatcher_core::machine::{Item, SourceReply, SourceRequest};
use dispatcher_core::{
    ClusterTime, Fault, Message, Point, Position, Progress, Record, RecordRef, Replay, Scan,
    ScanCursor, token_floor,
};
use uuid::Uuid;

use super::broker::SIZE_LIMIT;
use super::dice::{Dice, Mishap};

/// The time of day at which a run begins.
pub(crate) const DAWN: Duration = Duration::from_secs(1_800_000_000);
/// A token is made up to this long before its insert.
pub(crate) const TOKEN_AGE_MS: u64 = 3000;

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
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) commits: Vec<Commit>,
    /// Earlier positions have fallen off.
    pub(crate) oldest: ClusterTime,
    pub(crate) ailment: Option<Ailment>,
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
}

pub(crate) fn token(made: Duration, index: usize) -> Uuid {
    Uuid::from_u128(
        token_floor(DateTime::from_millis(made.as_millis() as i64)).as_u128() + index as u128,
    )
}

/// A position's increment is the number of commits before it.
pub(crate) fn position(time: Duration, commits: usize) -> Position {
    Position::new(
        ClusterTime { seconds: (DAWN + time).as_secs() as u32, increment: commits as u32 },
        Point::Before,
    )
}

impl History {
    /// Whether a feed that restarts from `progress` reads this commit.
    pub(crate) fn is_owed(&self, index: usize, progress: &Progress) -> bool {
        match progress {
            Progress::Live(position) => index >= position.time.increment as usize,
            Progress::Replay(replay) => {
                index >= replay.boundary.time.increment as usize
                    || self.commits[index].token >= replay.cursor_token()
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
            (SourceRequest::Now, _) => {
                return Ok(SourceReply::Now(position(now, self.commits.len())));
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
                *cursor = Cursor::Replay(self.scan(&replay));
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
                return Ok(SourceReply::Read(vec![Item::Position(Position::new(
                    at,
                    Point::Before,
                ))]));
            }
            (SourceRequest::Read(_), Cursor::Live { at, .. }) if at < self.oldest => return lost(),
            (SourceRequest::Read(_), Cursor::Live { next, mut at }) => {
                let end = self.commits.len().min(next + dice.rng.usize(1..12));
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

    /// By token, with each commit's waiting predecessors ahead of it.
    fn scan(&self, replay: &Replay) -> VecDeque<Item> {
        let stored = &self.commits[..replay.boundary.time.increment as usize];
        let mut waiting: BTreeSet<usize> = (0..stored.len())
            .filter(|index| stored[*index].token >= replay.cursor_token())
            .collect();
        let mut turns = Vec::from_iter(waiting.clone());
        turns.sort_by_key(|index| stored[*index].token);
        let mut items = VecDeque::new();
        for turn in turns {
            let due =
                waiting.extract_if(..=turn, |index| stored[*index].stream == stored[turn].stream);
            items.extend(due.map(|index| self.record(index)));
            items.push_back(Item::Scanned(Scan::new(
                None,
                ScanCursor::Token { token: stored[turn].token },
            )));
        }
        items.push_back(Item::End);
        items
    }

    fn record(&self, index: usize) -> Item {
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
        record.token = Some(commit.token);
        Item::Record(record)
    }
}
