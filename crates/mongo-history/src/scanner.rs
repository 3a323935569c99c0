//! The scan itself: commits with no date, then those with no token, then the rest by token.

use std::collections::VecDeque;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{ClusterTime, Entry, Fault, Replay, Scan, ScanCursor};
use dispatcher_mongo_link::MongoLink;
use uuid::Uuid;

use crate::collection::{Collection, Index, Query};
use crate::commit::{self, Listed};
use crate::order::Order;
use crate::span::{self, Span};

/// Commits without tokens are sifted out of this many at a time, so that no query runs for long.
const DATE_STRIDE: i32 = 20_000;

/// The replay half of a MongoDB source.
#[derive(Debug)]
pub struct Scanner {
    pub(crate) commits: Collection,
    walk: Option<Box<Walk>>,
}

#[derive(Debug)]
struct Walk {
    span: Span,
    /// What the last successful read has reached.
    scan: Scan,
    query: Query,
    /// Where the next query starts, once the present one has ended; `None` is the end.
    next: Option<ScanCursor>,
    page: VecDeque<Listed>,
    order: Order,
    /// Commits that must go out before the first of `page`.
    pull: Query,
    /// Whether those have been looked for.
    looked_back: bool,
}

impl Scanner {
    /// A scanner that has not begun.
    pub fn new(link: &MongoLink, database: &str, collection: &str) -> Self {
        Self { commits: Collection::new(link.clone(), database, collection), walk: None }
    }

    /// See [`Source::open_replay`](dispatcher_core::Source::open_replay).
    pub async fn open(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.close();
        let deployment = self.commits.link.deployment().await?;
        deployment.recognize(&replay.boundary)?;
        // A boundary can be a step ahead of the clock, where no read is allowed yet.
        let as_of = replay.boundary.time.min(deployment.time);
        self.open_span(Span { since: replay.since, until: None }, as_of, replay.scan).await
    }

    /// Whether a scan is under way.
    pub fn is_open(&self) -> bool {
        self.walk.is_some()
    }

    /// Abandons the scan.
    pub fn close(&mut self) {
        self.walk = None;
    }

    /// See [`Source::read`](dispatcher_core::Source::read).
    pub async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut walk = self.walk.take().ok_or_else(|| Fault::transient("the scan is not open"))?;
        let (span, scan) = (walk.span, walk.scan);
        let entries = match walk.read(&mut self.commits, max_bytes).await {
            Err(_) if self.commits.take_snapshot_loss() => {
                *walk = Walk::new(&self.commits, span, scan);
                Vec::new()
            }
            entries => entries?,
        };
        self.walk = (entries.last() != Some(&Entry::End)).then_some(walk);
        Ok(entries)
    }

    pub(crate) async fn open_span(
        &mut self,
        span: Span,
        as_of: ClusterTime,
        scan: Option<Scan>,
    ) -> Result<(), Fault> {
        self.commits.check_indexes().await?;
        self.commits.read_as_of(as_of);
        let scan = match scan {
            Some(scan) => scan,
            None => Scan::new(self.ceiling(span).await?, span.start()),
        };
        self.walk = Some(Box::new(Walk::new(&self.commits, span, scan)));
        Ok(())
    }

    async fn ceiling(&mut self, span: Span) -> Result<Option<Uuid>, Fault> {
        let filter = span::with_token(Uuid::nil(), span.highest_token());
        let find = doc! { "filter": filter, "sort": { "token": -1 }, "projection": { "token": 1 } };
        let mut query = self.commits.query();
        let highest = match self.commits.first(&mut query, Index::Token, find.clone()).await {
            Err(_) if self.commits.take_snapshot_loss() => {
                self.commits.first(&mut query, Index::Token, find).await
            }
            highest => highest,
        };
        Ok(match highest?.map(|commit| commit::rank(&commit)) {
            Some(ScanCursor::Token { token }) => Some(token),
            _ => None,
        })
    }
}

impl Walk {
    fn new(commits: &Collection, span: Span, scan: Scan) -> Self {
        Self {
            span,
            scan,
            query: commits.query(),
            next: Some(scan.cursor),
            page: VecDeque::new(),
            order: Order::new(commits),
            pull: commits.query(),
            looked_back: false,
        }
    }

    async fn read(
        &mut self,
        commits: &mut Collection,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::new();
        if self.page.is_empty() {
            let page = match self.next {
                _ if self.query.is_open() => commits.more(&mut self.query, max_bytes).await?,
                None => return Ok(vec![Entry::End]),
                Some(cursor) => {
                    self.reach(cursor, &mut entries);
                    self.start_query(commits, cursor).await?
                }
            };
            let page: Vec<_> = page.into_iter().map(Listed::new).collect();
            self.order.prepare(commits, self.span, &page).await?;
            self.page = page.into();
        }
        let mut bytes = 0;
        while let Some(commit) = self.page.front().filter(|_| bytes < max_bytes) {
            let early = if self.pull.is_open() {
                commits.more(&mut self.pull, max_bytes - bytes).await?
            } else if !self.looked_back
                && let Some(filter) = self.order.owed_before(commits, self.span, commit).await?
            {
                self.looked_back = true;
                let find =
                    doc! { "filter": filter, "sort": { "commitSequence": 1 }, "batchSize": 2 };
                commits.open(&mut self.pull, Index::Stream, find).await?
            } else {
                bytes += commit.document.as_bytes().len();
                self.send_first(&mut entries);
                continue;
            };
            for commit in early {
                bytes += commit.as_bytes().len();
                self.order.sent_early(&commit);
                entries.push(Entry::Document(commit));
            }
        }
        Ok(entries)
    }

    fn send_first(&mut self, entries: &mut Vec<Entry>) {
        let Some(commit) = self.page.pop_front() else { return };
        self.looked_back = false;
        if !self.order.take_early(&commit.document) {
            self.order.sent(&commit);
            entries.push(Entry::Document(commit.document));
        }
        self.reach(commit.rank, entries);
    }

    fn reach(&mut self, cursor: ScanCursor, entries: &mut Vec<Entry>) {
        // An index also lists a document under each element of an array, where its rank is not.
        if cursor >= self.scan.cursor && self.next.is_none_or(|next| cursor <= next) {
            self.scan.cursor = cursor;
            entries.push(Entry::Scanned(self.scan));
        }
    }

    async fn start_query(
        &mut self,
        commits: &mut Collection,
        cursor: ScanCursor,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let (index, filter);
        (index, filter, self.next) = match cursor {
            ScanCursor::Token { token } => {
                let Some(ceiling) = self.scan.ceiling else {
                    self.next = None;
                    return Ok(Vec::new());
                };
                (Index::Token, span::with_token(token, ceiling), None)
            }
            ScanCursor::Date { millis } => {
                let (filter, next) = self.stride(commits, DateTime::from_millis(millis)).await?;
                (Index::Date, filter, Some(next))
            }
            _ => (Index::Date, span::undated(), Some(ScanCursor::Date { millis: i64::MIN })),
        };
        commits.open(&mut self.query, index, doc! { "filter": filter, "sort": index.keys() }).await
    }

    /// The filter for the next run of dates, and what follows it.
    async fn stride(
        &mut self,
        commits: &mut Collection,
        first: DateTime,
    ) -> Result<(Document, ScanCursor), Fault> {
        let end = self.span.last_date();
        let find = doc! {
            "filter": { "createDateTime": { "$gte": first, "$lt": end } },
            "sort": Index::Date.keys(),
            "skip": DATE_STRIDE,
            "projection": { "_id": 0, "createDateTime": 1 },
        };
        let last = commits.first(&mut self.query, Index::Date, find).await?;
        Ok(match last.and_then(|last| last.get_datetime("createDateTime").ok()) {
            Some(last) => {
                (span::dated(first, last), ScanCursor::Date { millis: last.timestamp_millis() + 1 })
            }
            None => {
                (span::dated(first, end), ScanCursor::Token { token: self.span.lowest_token() })
            }
        })
    }
}
