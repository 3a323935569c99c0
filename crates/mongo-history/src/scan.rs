//! Reads a scan in its order: backdated commits, those with no date, those with no token, and
//! then the rest by token.

use std::collections::VecDeque;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{Entry, Fault};
use dispatcher_mongo_link::Cursor;

use crate::backdated::Backdated;
use crate::collection::Collection;
use crate::commit::{Positions, ScannedCommit};
use crate::cursor::{ScanCursor, ScanState};
use crate::index::Index;
use crate::order::{Scope, StreamOrder};
use crate::span::{self, ScanProgress};

/// One query for commits without a token examines this many, so that it does not run for long.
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
    order: StreamOrder,
    /// Reads the commits that must be sent before the first of `page`.
    predecessors: Cursor,
    /// Whether the first of `page` has been checked for such predecessors.
    is_first_checked: bool,
}

impl RunningScan {
    pub(crate) fn new(commits: &Collection, scope: Scope, state: ScanState) -> Self {
        Self {
            scope,
            state,
            query: commits.cursor(),
            next: Some(state.cursor),
            fetched: Vec::new(),
            page: VecDeque::new(),
            order: StreamOrder::new(commits),
            predecessors: commits.cursor(),
            is_first_checked: false,
        }
    }

    /// Begins again at `state`, which is where the last successful read had come to.
    pub(crate) fn restart(mut self, commits: &Collection, state: ScanState) -> Self {
        self.scope.backdated.iter_mut().for_each(Backdated::repeat_chunk);
        Self::new(commits, self.scope, state)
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
                    self.advance(cursor, &mut entries)?;
                    self.start_query(commits, cursor).await?
                }
            };
            for commit in page {
                let mut at = Positions::of(&commit);
                if self.state.cursor == ScanCursor::Backdated {
                    at.scan = ScanCursor::Backdated;
                }
                self.fetched.push((commit, at));
            }
        }
        let mut bytes = 0;
        while let Some((commit, at)) = self.page.front().filter(|_| bytes < max_bytes) {
            let early = if self.predecessors.is_open() {
                commits.more(&mut self.predecessors, max_bytes - bytes).await?
            } else if !self.is_first_checked
                && let Some(filter) =
                    self.order.unsent_predecessors(commits, &self.scope, at).await?
            {
                self.is_first_checked = true;
                let find =
                    doc! { "filter": filter, "sort": { "commitSequence": 1 }, "batchSize": 2 };
                commits.open(&mut self.predecessors, Index::Stream, find).await?
            } else {
                bytes += commit.as_bytes().len();
                self.send_first(&mut entries)?;
                continue;
            };
            for commit in early {
                bytes += commit.as_bytes().len();
                self.order.mark_sent_early(&commit);
                entries.push(Entry::Document(commit));
            }
        }
        Ok(entries)
    }

    fn send_first(&mut self, entries: &mut Vec<Entry>) -> Result<(), Fault> {
        let Some((commit, at)) = self.page.pop_front() else { return Ok(()) };
        self.is_first_checked = false;
        if !self.order.take_early(&commit) {
            self.order.mark_sent(&at);
            entries.push(Entry::Document(commit));
        }
        self.advance(at.scan, entries)
    }

    fn advance(&mut self, cursor: ScanCursor, entries: &mut Vec<Entry>) -> Result<(), Fault> {
        // An index also lists a document under each element of an array, and so out of order.
        if cursor >= self.state.cursor && self.next.is_none_or(|next| cursor <= next) {
            self.state.cursor = cursor;
            entries.push(Entry::Scanned(self.state.to_scan()?));
        }
        Ok(())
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
                let (filter, next) = self.next_date_range(commits, millis).await?;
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
        from_millis: i64,
    ) -> Result<(Document, ScanCursor), Fault> {
        let (first, end) = (DateTime::from_millis(from_millis), self.scope.span.last_date());
        let find = doc! {
            "filter": { "createDateTime": { "$gte": first, "$lt": end } },
            "sort": Index::Date.keys(),
            "skip": DATE_RANGE_COMMITS,
            "projection": { "_id": 0, "createDateTime": 1 },
        };
        let last = commits.first(Index::Date, find).await?;
        let last = last.and_then(|last| last.get_datetime("createDateTime").ok());
        let next = match last {
            Some(last) => ScanCursor::Date { millis: last.timestamp_millis() + 1 },
            None => ScanCursor::Token { token: self.scope.span.lowest_token() },
        };
        Ok((span::dated(first, last.unwrap_or(end)), next))
    }
}
