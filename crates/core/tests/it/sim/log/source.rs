//! Documents that a restore can take back, and a source that reads them.

use std::time::Duration;

use bson::Bson;
use dispatcher_core::machine::{Item, SourceReply, SourceRequest};
use dispatcher_core::{
    ClusterTime, Coverage, Fault, Message, Point, Position, Record, RecordRef, Scan, Survey,
};

use crate::sim::Flaw;
use crate::sim::broker::SIZE_LIMIT;
use crate::sim::history::DAWN;

#[derive(Clone, Debug, Default)]
pub(super) struct Document {
    /// Rises with each write, also across a restore. It is the `_id`, and is in each body.
    pub(super) serial: usize,
    /// What its message ids are made of. A write after a restore can use a name again.
    pub(super) name: usize,
    pub(super) key: u32,
    pub(super) parts: usize,
    pub(super) flaw: Option<Flaw>,
    pub(super) is_barrier: bool,
    /// Whether no position lies between it and the next.
    pub(super) is_joined: bool,
    /// The live history still has its insert.
    pub(super) is_deleted: bool,
    pub(super) written: Duration,
}

#[derive(Default)]
pub(super) struct Source {
    pub(super) documents: Vec<Document>,
    /// Earlier positions have fallen off.
    pub(super) oldest: ClusterTime,
    pub(super) writes: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Cursor {
    #[default]
    Closed,
    Live(usize),
    Replay {
        next: usize,
        end: usize,
    },
}

#[derive(serde::Serialize, serde::Deserialize)]
struct ScanState {
    next: usize,
}

/// The serial and the part that a message's body names, and whether it can be sent.
pub(super) fn parse(message: &Message) -> (usize, usize, bool) {
    let body = &message.body;
    (usize::from(u16::from_be_bytes([body[0], body[1]])), usize::from(body[2]), body[3] == 0)
}

impl Source {
    pub(super) fn push(&mut self, document: Document, now: Duration) {
        self.documents.push(Document { serial: self.writes, written: now, ..document });
        self.writes += 1;
    }

    pub(super) fn index_of(&self, serial: usize) -> Option<usize> {
        self.documents.binary_search_by_key(&serial, |document| document.serial).ok()
    }

    pub(super) fn delete(&mut self, serials: &[usize]) {
        for serial in serials {
            if let Some(index) = self.index_of(*serial) {
                self.documents[index].is_deleted = true;
            }
        }
    }

    /// Its increment is the number of documents before it, and its token names the last of them.
    pub(super) fn position(&self, time: Duration, count: usize) -> Position {
        let time = ClusterTime { seconds: (DAWN + time).as_secs() as u32, increment: count as u32 };
        let last = self.documents[..count].last().map_or(0, |last| last.serial + 1);
        Position::new(time, Point::Token { data: last.to_string().into() })
    }

    /// The number of documents before a position, unless a restore has taken it away.
    pub(super) fn find(&self, position: &Position) -> Option<usize> {
        Some(position.time.increment as usize).filter(|count| {
            *count <= self.documents.len()
                && self.position(Duration::ZERO, *count).point == position.point
        })
    }

    /// A read gives `most` documents at most.
    pub(super) fn answer(
        &self,
        cursor: &mut Cursor,
        request: SourceRequest,
        now: Duration,
        most: usize,
    ) -> Result<SourceReply, Fault> {
        let lost = || Fault::position_lost("the history is gone");
        match (request, std::mem::take(cursor)) {
            (SourceRequest::Survey(_), _) => {
                let mut survey = Survey::new(self.position(now, self.documents.len()));
                survey.coverage = Coverage::Everything;
                return Ok(SourceReply::Surveyed(survey));
            }
            (SourceRequest::Open(from), _) => {
                let next = self.find(&from).filter(|_| from.time >= self.oldest);
                *cursor = Cursor::Live(next.ok_or_else(lost)?);
            }
            (SourceRequest::OpenReplay(replay), _) => {
                let next = replay.scan.map_or(0, |scan| scan.state::<ScanState>().unwrap().next);
                let end = self.find(&replay.boundary).ok_or_else(lost)?;
                *cursor = Cursor::Replay { next, end };
            }
            (SourceRequest::Read(_), Cursor::Closed) => {
                return Err(Fault::transient("the server was restarted"));
            }
            (SourceRequest::Read(_), Cursor::Live(next)) => {
                let end = self.documents.len().min(next + most);
                let mut items = Vec::new();
                for (document, count) in self.documents[next..end].iter().zip(next + 1..) {
                    items.push(Item::Record(document.record()));
                    let position = || Item::Position(self.position(document.written, count));
                    items.extend((!document.is_joined).then(position));
                }
                items.extend((next == end).then(|| Item::Position(self.position(now, end))));
                *cursor = Cursor::Live(end);
                return Ok(SourceReply::Read(items));
            }
            (SourceRequest::Read(_), Cursor::Replay { next, end }) => {
                let stop = end.min(next + most);
                let mut items = Vec::new();
                for (document, next) in self.documents[next..stop].iter().zip(next + 1..) {
                    items.extend((!document.is_deleted).then(|| Item::Record(document.record())));
                    items.push(Item::Scanned(Scan::new(&ScanState { next }, None).unwrap()));
                }
                items.extend((stop == end).then_some(Item::End));
                *cursor = Cursor::Replay { next: stop, end };
                return Ok(SourceReply::Read(items));
            }
        }
        Ok(SourceReply::Opened)
    }
}

impl Document {
    fn record(&self) -> Record {
        let message = |part: usize| {
            let flaw = self.flaw.filter(|_| part + 1 == self.parts);
            let [high, low] = (self.serial as u16).to_be_bytes();
            let mut body = vec![high, low, part as u8, u8::from(flaw == Some(Flaw::Unsendable))];
            body.resize(if flaw == Some(Flaw::Oversized) { SIZE_LIMIT + 1 } else { 50 }, 0);
            Message::new(format!("{}:{part}", self.name), body)
        };
        let messages = match self.flaw {
            Some(Flaw::Unencodable) => Err(Fault::poison("it cannot be encoded")),
            // One copy for each of two routing keys.
            _ if self.is_barrier => Ok(vec![message(0), message(0)]),
            _ => Ok((0..self.parts).map(message).collect()),
        };
        let id = Bson::Int64(self.serial as i64);
        let reference = RecordRef::new(self.name.to_string(), self.key.to_string(), id);
        let mut record = Record::new(reference, messages);
        record.is_barrier = self.is_barrier;
        record
    }
}
