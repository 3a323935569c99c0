//! Stored commits as a source of their own.

use std::ops::RangeInclusive;

use bson::{Bson, DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{Entry, Fault, OutboxFields, Point, Pointer, Position, Scan, Source};
use dispatcher_mongo_link::{Cursor, MongoLink};
use serde::de::DeserializeOwned;

use crate::catalog::Catalog;
use crate::collection::View;
use crate::index::{Index, index_keys};
use crate::order::Scope;
use crate::outbox::{OutboxScan, Selection};
use crate::scanner::Scanner;
use crate::span::{self, Span};
use crate::{no_match, stream_filter};

/// A [`Source`] that gives stored commits, each stream in order, and then ends.
///
/// It reads the collection as it was when the feed began, for as long as the server keeps that
/// snapshot, and a later one after that. By default it gives every commit.
#[derive(Debug)]
pub struct HistorySource {
    scanner: Scanner,
    /// For an outbox, this scans in place of `scanner`.
    outbox: Option<Box<OutboxScan>>,
    span: Span,
    stream: Option<String>,
    sequence: Option<RangeInclusive<i64>>,
    documents: Option<Vec<Bson>>,
    gives_every_position: bool,
    reading: Option<Reading>,
}

#[derive(Debug)]
enum Reading {
    Scan(Position),
    /// The commits of one stream or of given ids, which are all read again after a failure.
    Selection(Box<Cursor>, Vec<RawDocumentBuf>),
}

impl HistorySource {
    /// Every commit of a collection.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        let scanner = Scanner::new(Catalog::new(link.into(), database, collection));
        Self {
            scanner,
            outbox: None,
            span: Span::default(),
            stream: None,
            sequence: None,
            documents: None,
            gives_every_position: false,
            reading: None,
        }
    }

    /// Every document of an outbox. A stream is then an ordering key, and a document's time is
    /// [that of its fields](OutboxFields::time_of). One that has no time is never left out.
    pub fn outbox(
        link: impl Into<MongoLink>,
        database: &str,
        collection: &str,
        fields: OutboxFields,
    ) -> Self {
        let link = link.into();
        let scan = OutboxScan::new(Catalog::of_outbox(link.clone(), database, collection), fields);
        Self { outbox: Some(Box::new(scan)), ..Self::new(link, database, collection) }
    }

    /// Leaves out commits made before `time`, by their token or else their `createDateTime`.
    #[must_use]
    pub fn since(mut self, time: DateTime) -> Self {
        self.span.since = Some(time);
        self
    }

    /// Leaves out commits made after `time`.
    #[must_use]
    pub fn until(mut self, time: DateTime) -> Self {
        self.span.until = Some(time);
        self
    }

    /// Gives one stream only. The text finds an id of any type, as the header `streamId` shows it.
    #[must_use]
    pub fn stream(mut self, id: &str) -> Self {
        self.stream = Some(id.to_owned());
        self
    }

    /// Gives only these values of `commitSequence`, of the commits of one [`stream`](Self::stream).
    #[must_use]
    pub fn sequence(mut self, range: RangeInclusive<i64>) -> Self {
        self.sequence = Some(range);
        self
    }

    /// Gives only the commits with these values of `_id`. An outbox's documents then come in the
    /// order of their order field, or else of their `_id`.
    #[must_use]
    pub fn documents(mut self, ids: impl IntoIterator<Item = Bson>) -> Self {
        self.documents = Some(ids.into_iter().collect());
        self
    }

    /// Gives a position after each commit of a scan, instead of one for each read. That is slower,
    /// and repeats less after a restart.
    #[must_use]
    pub fn with_every_position(mut self) -> Self {
        self.gives_every_position = true;
        self
    }

    /// Whether it gives positions. For one stream of commits or for given ids it has none, and gives
    /// everything again, in the same order, each time that it is opened.
    pub fn has_positions(&self) -> bool {
        self.selection().is_none()
    }

    /// About how many commits it will give, for a progress bar.
    ///
    /// # Errors
    ///
    /// The server failed, or took over 10 s to count.
    pub async fn count(&self) -> Result<u64, Fault> {
        let filter = match (self.selection(), self.span) {
            (Some((_, filter)), _) => filter,
            (None, Span { since: None, until: None }) => Document::new(),
            (None, span) => span::with_token(span.lowest_token(), span.highest_token()),
        };
        self.scanner.commits.count(filter).await
    }

    /// Checks that a stored commit matches the stream, the sequence and the times.
    ///
    /// # Errors
    ///
    /// A fatal fault that says what is stored instead, or the failure to ask.
    pub async fn require_match(&self) -> Result<(), Fault> {
        if let Some(scan) = &self.outbox {
            let outbox = &mut scan.outbox.at(View::Latest);
            return no_match::require_outbox_match(outbox, self.span, &scan.fields).await;
        }
        let mut commits = self.scanner.commits.at(View::Latest);
        commits
            .verify(if self.stream.is_some() { &[Index::Stream] } else { &Index::OF_TAPEWORM })
            .await?;
        no_match::require_match(&mut commits, self.span, self.stream.as_deref()).await?;
        match (&self.stream, &self.sequence, self.selection()) {
            (Some(id), Some(_), Some((_, filter))) => {
                no_match::require_in_sequence(&mut commits, id, filter).await
            }
            _ => Ok(()),
        }
    }

    /// The index and the filter, if only one stream or some ids are wanted.
    fn selection(&self) -> Option<(Index, Document)> {
        let mut filter = self.span.filter();
        let mut index = None;
        if let Some(id) = self.stream.as_ref().filter(|_| self.outbox.is_none()) {
            filter.extend(stream_filter::of(id));
            if let Some(range) = &self.sequence {
                let between = doc! { "$gte": range.start(), "$lte": range.end() };
                filter.insert("commitSequence", between);
            }
            index = Some(Index::Stream);
        }
        if let Some(ids) = &self.documents {
            filter.insert("_id", doc! { "$in": ids });
            index = Some(Index::Id);
        }
        Some((index?, filter))
    }

    /// The order of a selection, which leaves no two documents equal.
    fn sort(&self, index: Index) -> Document {
        let mut sort = match &self.outbox {
            None => Index::Stream.keys(),
            Some(scan) => {
                let order = scan.fields.order.as_ref().and_then(Pointer::query_path);
                index_keys(order.as_slice(), 1)
            }
        };
        if index == Index::Id {
            sort.insert("_id", 1);
        }
        sort
    }
}

impl Source for HistorySource {
    async fn now(&mut self) -> Result<Position, Fault> {
        Ok(Position::new(self.scanner.commits.catalog.cluster_time().await?, Point::Before))
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reading = Some(match self.selection() {
            None if let Some(scan) = &mut self.outbox => {
                let (span, key) = (self.span, self.stream.clone());
                let selection = Selection { span, key, ..Selection::default() };
                scan.open(selection, from.time, scan_at::<Scan>(from).as_ref()).await?;
                Reading::Scan(from.clone())
            }
            None => {
                let scope = Scope { span: self.span, backdated: None };
                self.scanner.open(scope, from.time, scan_at(from)).await?;
                Reading::Scan(from.clone())
            }
            Some((index, filter)) => {
                let indexes: &[Index] = if index == Index::Stream { &[index] } else { &[] };
                self.scanner.commits.verify(indexes).await?;
                let mut query = self.scanner.commits.cursor();
                let mut find =
                    doc! { "filter": filter, "sort": self.sort(index), "allowDiskUse": true };
                find.insert("readConcern", doc! { "level": "majority", "afterClusterTime": bson::Timestamp::from(from.time) });
                let first = self.scanner.commits.open(&mut query, index, find).await?;
                Reading::Selection(Box::new(query), first)
            }
        });
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        match &mut self.reading {
            None => Err(Fault::transient("the scan is not open")),
            Some(Reading::Selection(query, first)) => {
                let mut commits = std::mem::take(first);
                commits.extend(self.scanner.commits.more(query, max_bytes).await?);
                Ok(commits
                    .into_iter()
                    .map(Entry::Document)
                    .chain((!query.is_open()).then_some(Entry::End))
                    .collect())
            }
            Some(Reading::Scan(start)) => {
                let mut entries = match &mut self.outbox {
                    Some(scan) => scan.read(max_bytes).await?,
                    None => self.scanner.read(max_bytes).await?,
                };
                let scans =
                    entries.iter_mut().rev().filter(|entry| matches!(entry, Entry::Scanned(_)));
                for entry in scans.take(if self.gives_every_position { usize::MAX } else { 1 }) {
                    if let Entry::Scanned(scan) = entry
                        && let Ok(data) = serde_json::to_string(scan)
                    {
                        let point = Point::Token { data: data.into() };
                        *entry = Entry::Position(Position::new(start.time, point));
                    }
                }
                entries.retain(|entry| !matches!(entry, Entry::Scanned(_)));
                Ok(entries)
            }
        }
    }
}

/// To the dispatcher this source is live, so a scan's progress travels as a position's token.
fn scan_at<T: DeserializeOwned>(position: &Position) -> Option<T> {
    serde_json::from_str(position.as_token()?).ok()
}
