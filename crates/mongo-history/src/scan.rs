//! Reads a scan in its order: backdated commits, those with no date, those with no token, and
//! then the rest by token.

use std::collections::VecDeque;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{Entry, Fault};
use dispatcher_mongo_link::Cursor;

use crate::backdated::Backdated;
use crate::collection::Collection;
use crate::commit::ScannedCommit;
use crate::cursor::{ScanCursor, ScanState};
use crate::index::Index;
use crate::order::{Order, Scope};
use crate::span::{self, ScanProgress};

/// Commits without tokens are searched for among this many at a time, so that no query runs for long.
const DATE_RANGE_COMMITS: i32 = 20_000;

#[derive(Debug)]
pub(crate) struct RunningScan {
    scope: Scope,
    /// How far the scan has come.
    pub(crate) state: ScanState,
    query: Cursor,
    /// Where the next query starts, once the present one has ended; `None` is the end.
    next: Option<ScanCursor>,
    /// The next page. A read ends once it has fetched one, so that its caller can take commits out.
    pub(crate) fetched: Vec<ScannedCommit>,
    page: VecDeque<ScannedCommit>,
    order: Order,
    /// Reads the commits that must be sent before the first of `page`.
    predecessors: Cursor,
    /// Whether the first of `page` has been checked for such predecessors.
    has_checked_predecessors: bool,
}

impl RunningScan {
    pub(crate) fn new(commits: &Collection, scope: Scope, scan: ScanState) -> Self {
        Self {
            scope,
            state: scan,
            query: commits.cursor(),
            next: Some(scan.cursor),
            fetched: Vec::new(),
            page: VecDeque::new(),
            order: Order::new(commits),
            predecessors: commits.cursor(),
            has_checked_predecessors: false,
        }
    }

    /// Begins again at `scan`, which is where the last successful read had come to.
    pub(crate) fn restart(mut self, commits: &Collection, scan: ScanState) -> Self {
        self.scope.backdated.iter_mut().for_each(Backdated::repeat_chunk);
        Self::new(commits, self.scope, scan)
    }

    pub(crate) fn progress(&self) -> ScanProgress {
        ScanProgress { span: self.scope.span, scan: self.state }
    }

    /// Whether a commit of the fetched page needs a query for its predecessors.
    pub(crate) fn needs_predecessor_query(&self) -> bool {
        !self.order.knows_predecessors(&self.fetched)
    }

    pub(crate) async fn read(
        &mut self,
        commits: &mut Collection,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::new();
        if !self.fetched.is_empty() {
            self.order.prepare(commits, &self.scope, &self.fetched).await?;
            self.page = std::mem::take(&mut self.fetched).into();
        } else if self.page.is_empty() {
            let page = match self.next {
                _ if self.query.is_open() => commits.more(&mut self.query, max_bytes).await?,
                None => return Ok(vec![Entry::End]),
                Some(cursor) => {
                    self.advance(cursor, &mut entries);
                    self.start_query(commits, cursor).await?
                }
            };
            self.fetched = page.into_iter().map(ScannedCommit::new).collect();
            if self.state.cursor == ScanCursor::Backdated {
                self.fetched
                    .iter_mut()
                    .for_each(|commit| commit.scan_position = ScanCursor::Backdated);
            }
        }
        let mut bytes = 0;
        while let Some(commit) = self.page.front().filter(|_| bytes < max_bytes) {
            let early = if self.predecessors.is_open() {
                commits.more(&mut self.predecessors, max_bytes - bytes).await?
            } else if !self.has_checked_predecessors
                && let Some(filter) =
                    self.order.unsent_predecessors(commits, &self.scope, commit).await?
            {
                self.has_checked_predecessors = true;
                let find =
                    doc! { "filter": filter, "sort": { "commitSequence": 1 }, "batchSize": 2 };
                commits.open(&mut self.predecessors, Index::Stream, find).await?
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
        self.has_checked_predecessors = false;
        if !self.order.take_early(&commit.document) {
            self.order.sent(&commit);
            entries.push(Entry::Document(commit.document));
        }
        self.advance(commit.scan_position, entries);
    }

    fn advance(&mut self, cursor: ScanCursor, entries: &mut Vec<Entry>) {
        // An index also lists a document under each element of an array, away from its scan position.
        if cursor >= self.state.cursor && self.next.is_none_or(|next| cursor <= next) {
            self.state.cursor = cursor;
            entries.push(Entry::Scanned(self.state.into()));
        }
    }

    async fn start_query(
        &mut self,
        commits: &mut Collection,
        cursor: ScanCursor,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let (index, filter);
        (index, filter, self.next) = match cursor {
            ScanCursor::Backdated => {
                let chunk = match &mut self.scope.backdated {
                    Some(backdated) => backdated.next_chunk().await?,
                    None => None,
                };
                let Some(filter) = chunk else {
                    (self.scope.backdated, self.next) = (None, Some(self.scope.span.start()));
                    return Ok(Vec::new());
                };
                (Index::Id, filter, Some(cursor))
            }
            ScanCursor::Token { token } => {
                let Some(ceiling) = self.state.ceiling else {
                    self.next = None;
                    return Ok(Vec::new());
                };
                (Index::Token, span::with_token(token, ceiling), None)
            }
            ScanCursor::Date { millis } => {
                let (filter, next) =
                    self.next_date_range(commits, DateTime::from_millis(millis)).await?;
                (Index::Date, filter, Some(next))
            }
            ScanCursor::Undated => {
                (Index::Date, span::undated(), Some(ScanCursor::Date { millis: i64::MIN }))
            }
        };
        commits.open(&mut self.query, index, doc! { "filter": filter, "sort": index.keys() }).await
    }

    /// The filter for the next run of dates, and what follows it.
    async fn next_date_range(
        &mut self,
        commits: &mut Collection,
        first: DateTime,
    ) -> Result<(Document, ScanCursor), Fault> {
        let end = self.scope.span.last_date();
        let find = doc! {
            "filter": { "createDateTime": { "$gte": first, "$lt": end } },
            "sort": Index::Date.keys(),
            "skip": DATE_RANGE_COMMITS,
            "projection": { "_id": 0, "createDateTime": 1 },
        };
        let last = commits.first(Index::Date, find).await?;
        Ok(match last.and_then(|last| last.get_datetime("createDateTime").ok()) {
            Some(last) => {
                (span::dated(first, last), ScanCursor::Date { millis: last.timestamp_millis() + 1 })
            }
            None => (
                span::dated(first, end),
                ScanCursor::Token { token: self.scope.span.lowest_token() },
            ),
        })
    }
}
