//! Stored commits as a source of their own.

use bson::{Bson, DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{Entry, Fault, OutboxFields, Point, Position, Scan, Source};
use dispatcher_mongo_link::{Cursor, MongoLink};
use serde::de::DeserializeOwned;

use crate::catalog::Catalog;
use crate::collection::View;
use crate::index::Index;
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
    documents: Option<Vec<Bson>>,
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
        let span = Span::default();
        Self { scanner, outbox: None, span, stream: None, documents: None, reading: None }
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

    /// Gives only the commits with these values of `_id`.
    #[must_use]
    pub fn documents(mut self, ids: impl IntoIterator<Item = Bson>) -> Self {
        self.documents = Some(ids.into_iter().collect());
        self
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

    /// Checks that a stored commit matches the stream and the times.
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
        no_match::require_match(&mut commits, self.span, self.stream.as_deref()).await
    }

    /// The index and the filter, if only one stream or some ids are wanted.
    fn selection(&self) -> Option<(Index, Document)> {
        let mut filter = self.span.filter();
        let mut index = None;
        if let Some(id) = self.stream.as_ref().filter(|_| self.outbox.is_none()) {
            filter.extend(stream_filter::of(id));
            index = Some(Index::Stream);
        }
        if let Some(ids) = &self.documents {
            filter.insert("_id", doc! { "$in": ids });
            index = Some(Index::Id);
        }
        Some((index?, filter))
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
                    doc! { "filter": filter, "sort": Index::Stream.keys(), "allowDiskUse": true };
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
                let last_scan =
                    entries.iter_mut().rfind(|entry| matches!(entry, Entry::Scanned(_)));
                if let Some(entry) = last_scan
                    && let Entry::Scanned(scan) = entry
                    && let Ok(data) = serde_json::to_string(scan)
                {
                    let point = Point::Token { data: data.into() };
                    *entry = Entry::Position(Position::new(start.time, point));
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
