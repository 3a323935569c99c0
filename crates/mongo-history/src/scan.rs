//! The order of a scan: backdated commits, those with no date, those with no token, and then the
//! rest by token.

use std::collections::VecDeque;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use dispatcher_core::{Entry, Fault};

use crate::backdated::Backdated;
use crate::collection::{Collection, Index, Query};
use crate::commit::Listed;
use crate::cursor::{ScanCursor, ScanState};
use crate::order::{Order, Scope};
use crate::span::{self, ScanProgress};

/// Commits without tokens are sifted out of this many at a time, so that no query runs for long.
const DATE_STRIDE: i32 = 20_000;

#[derive(Debug)]
pub(crate) struct Walk {
    scope: Scope,
    /// How far it has come.
    pub(crate) scan: ScanState,
    query: Query,
    /// Where the next query starts, once the present one has ended; `None` is the end.
    next: Option<ScanCursor>,
    /// The next page. A read ends once it has fetched one, so that its caller can take commits out.
    pub(crate) fetched: Vec<Listed>,
    page: VecDeque<Listed>,
    order: Order,
    /// Commits that must go out before the first of `page`.
    pull: Query,
    /// Whether those have been looked for.
    looked_back: bool,
}

impl Walk {
    pub(crate) fn new(commits: &Collection, scope: Scope, scan: ScanState) -> Self {
        Self {
            scope,
            scan,
            query: commits.query(),
            next: Some(scan.cursor),
            fetched: Vec::new(),
            page: VecDeque::new(),
            order: Order::new(commits),
            pull: commits.query(),
            looked_back: false,
        }
    }

    /// Begins again at `scan`, which is where the last successful read had come to.
    pub(crate) fn restart(mut self, commits: &Collection, scan: ScanState) -> Self {
        self.scope.backdated.iter_mut().for_each(Backdated::repeat_chunk);
        Self::new(commits, self.scope, scan)
    }

    pub(crate) fn progress(&self) -> ScanProgress {
        ScanProgress { span: self.scope.span, scan: self.scan }
    }

    /// Whether a commit of the fetched page needs a query for its predecessors.
    pub(crate) fn must_look_back(&self) -> bool {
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
                    self.reach(cursor, &mut entries);
                    self.start_query(commits, cursor).await?
                }
            };
            self.fetched = page.into_iter().map(Listed::new).collect();
            if self.scan.cursor == ScanCursor::Backdated {
                self.fetched.iter_mut().for_each(|commit| commit.rank = ScanCursor::Backdated);
            }
        }
        let mut bytes = 0;
        while let Some(commit) = self.page.front().filter(|_| bytes < max_bytes) {
            let early = if self.pull.is_open() {
                commits.more(&mut self.pull, max_bytes - bytes).await?
            } else if !self.looked_back
                && let Some(filter) = self.order.owed_before(commits, &self.scope, commit).await?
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
            entries.push(Entry::Scanned(self.scan.into()));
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
            ScanCursor::Undated => {
                (Index::Date, span::undated(), Some(ScanCursor::Date { millis: i64::MIN }))
            }
        };
        commits.open(&mut self.query, index, doc! { "filter": filter, "sort": index.keys() }).await
    }

    /// The filter for the next run of dates, and what follows it.
    async fn stride(
        &mut self,
        commits: &mut Collection,
        first: DateTime,
    ) -> Result<(Document, ScanCursor), Fault> {
        let end = self.scope.span.last_date();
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
            None => (
                span::dated(first, end),
                ScanCursor::Token { token: self.scope.span.lowest_token() },
            ),
        })
    }
}
