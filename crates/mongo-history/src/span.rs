//! The times that a scan covers, as filters.

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::{token_floor, token_time};
use uuid::Uuid;

use crate::cursor::{ScanCursor, ScanState};

/// Both ends are inclusive. A commit's time is its token's, or else its `createDateTime`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub(crate) since: Option<DateTime>,
    pub(crate) until: Option<DateTime>,
}

impl Span {
    pub(crate) fn start(self) -> ScanCursor {
        self.since.map_or(ScanCursor::Undated, |since| ScanCursor::Date {
            millis: since.timestamp_millis(),
        })
    }

    pub(crate) fn begins_after(self, cursor: ScanCursor) -> bool {
        self.since.is_some_and(|since| match cursor {
            ScanCursor::Token { token } => token_time(token) < since,
            ScanCursor::Date { millis } => millis < since.timestamp_millis(),
            _ => true,
        })
    }

    pub(crate) fn lowest_token(self) -> Uuid {
        self.since.map_or(Uuid::nil(), token_floor)
    }

    pub(crate) fn highest_token(self) -> Uuid {
        self.until.map_or(Uuid::max(), |until| {
            Uuid::from_u128(token_floor(until).as_u128() | u128::MAX >> 48)
        })
    }

    pub(crate) fn last_date(self) -> DateTime {
        self.until.unwrap_or(DateTime::MAX)
    }

    /// Matches all of the span, where another index does the finding.
    pub(crate) fn filter(self) -> Document {
        let mut kinds = vec![
            with_token(self.lowest_token(), self.highest_token()),
            dated(self.since.unwrap_or(DateTime::MIN), self.last_date()),
        ];
        if self.since.is_none() {
            kinds.push(undated());
        }
        doc! { "$or": kinds }
    }
}

/// How far a scan has come through its span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanProgress {
    pub(crate) span: Span,
    pub(crate) scan: ScanState,
}

impl ScanProgress {
    /// The same scan, once it has ended.
    pub(crate) fn to_end(mut self) -> Self {
        self.scan.cursor = ScanCursor::Token { token: self.scan.ceiling.unwrap_or_default() };
        self
    }

    pub(crate) fn has_reached(self, cursor: ScanCursor) -> bool {
        cursor <= self.scan.cursor || self.span.begins_after(cursor)
    }
}

pub(crate) fn with_token(first: Uuid, last: Uuid) -> Document {
    doc! { "token": tokens(first, last) }
}

/// Commits with no token.
pub(crate) fn dated(first: DateTime, last: DateTime) -> Document {
    doc! { "createDateTime": { "$gte": first, "$lte": last }, "token": { "$not": tokens(Uuid::nil(), Uuid::max()) } }
}

/// Commits with neither a token nor a date.
pub(crate) fn undated() -> Document {
    doc! { "createDateTime": { "$not": { "$gte": DateTime::MIN } }, "token": { "$not": tokens(Uuid::nil(), Uuid::max()) } }
}

/// Commits that either of their times puts before `time`, and those with no time.
pub(crate) fn older_than(time: DateTime) -> Document {
    let token =
        doc! { "$gte": bson::Uuid::from(Uuid::nil()), "$lt": bson::Uuid::from(token_floor(time)) };
    doc! { "$or": [{ "token": token }, { "createDateTime": { "$lt": time } }, undated()] }
}

/// The server sorts binaries by length and subtype first, so only UUIDs fall in this range.
fn tokens(first: Uuid, last: Uuid) -> Document {
    let binary = |token| Bson::from(bson::Uuid::from(token));
    doc! { "$gte": binary(first), "$lte": binary(last) }
}
