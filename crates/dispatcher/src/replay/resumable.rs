//! Gives a replay's source positions from which another process can continue.

use dispatcher_core::{DocumentId, Entry, Fault, Point, Position, Source};
use dispatcher_mongo_history::HistorySource;
use serde::{Deserialize, Serialize};

/// How far a replay has come. It travels as the token of a position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Bookmark {
    /// The token of the scan's own position, if it has given one.
    scan: Option<String>,
    /// The last document before this point.
    last: Option<DocumentId>,
    /// Whether nothing follows.
    pub(super) finished: bool,
}

impl Bookmark {
    /// A position with no token is the start.
    pub(super) fn of(position: &Position) -> Result<Self, Fault> {
        let read = position.as_token().map(serde_json::from_str).transpose();
        read.map(Option::unwrap_or_default)
            .map_err(|error| Fault::fatal(format!("the replay's position is unreadable: {error}")))
    }
}

/// `position` with `value` as its token.
pub(super) fn with_token(position: &Position, value: &impl Serialize) -> Position {
    let data = serde_json::json!(value).to_string().into();
    Position::new(position.time, Point::Token { data })
}

/// Gives a [`Bookmark`] as often as it can, and a last one that says that the replay has finished.
pub(super) struct Resumable {
    source: HistorySource,
    has_positions: bool,
    /// Where the source was opened.
    start: Position,
    bookmark: Bookmark,
    /// The last document before `start`, until the source has passed it.
    repeated: Option<DocumentId>,
}

impl Resumable {
    pub(super) fn new(source: HistorySource) -> Self {
        Self {
            has_positions: source.has_positions(),
            source: source.with_every_position(),
            start: Position::token(""),
            bookmark: Bookmark::default(),
            repeated: None,
        }
    }

    fn position(&self) -> Entry {
        Entry::Position(with_token(&self.start, &self.bookmark))
    }

    /// A scan continues with the last document that it gave. A source without positions starts
    /// over, and so repeats everything up to that document.
    fn is_repeat(&mut self, id: Option<&DocumentId>) -> bool {
        let Some(repeated) = &self.repeated else { return false };
        let is_last = id == Some(repeated);
        if is_last || self.has_positions {
            self.repeated = None;
        }
        is_last || !self.has_positions
    }
}

impl Source for Resumable {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.source.now().await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.bookmark = Bookmark::of(from)?;
        self.repeated = self.bookmark.last.clone();
        let scan = self.bookmark.scan.as_deref();
        let point = scan.map_or(Point::Before, |data| Point::Token { data: data.into() });
        self.start = Position::new(from.time, point);
        self.source.open(&self.start).await
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::new();
        for entry in self.source.read(max_bytes).await? {
            match entry {
                Entry::Document(document) => {
                    let id = DocumentId::verbatim(&document);
                    if !self.is_repeat(id.as_ref()) {
                        self.bookmark.last = id;
                        entries.push(Entry::Document(document));
                        entries.extend((!self.has_positions).then(|| self.position()));
                    }
                }
                Entry::Position(position) => {
                    self.bookmark.scan = position.as_token().map(str::to_owned);
                    entries.push(self.position());
                }
                Entry::End if !self.has_positions && self.repeated.is_some() => {
                    tracing::warn!(
                        "the last commit that the job sent is no longer stored, so the job starts over"
                    );
                    self.repeated = None;
                    self.source.open(&self.start).await?;
                }
                Entry::End => {
                    self.bookmark.finished = true;
                    entries.extend([self.position(), Entry::End]);
                }
                _ => {}
            }
        }
        Ok(entries)
    }
}
