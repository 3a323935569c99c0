//! A scan that outlasts the server's snapshots.

use bson::doc;
use dispatcher_core::{ClusterTime, Commit, Entry, Fault, Replay, Scan};
use uuid::Uuid;

use crate::backdated::Backdated;
use crate::catalog::Catalog;
use crate::collection::{Collection, View};
use crate::cursor::{ScanCursor, ScanState};
use crate::index::Index;
use crate::order::Scope;
use crate::scan::RunningScan;
use crate::span::{self, Span};

/// Reads stored commits, each stream in order. It begins with a snapshot of a given moment, and
/// takes a new one whenever the server has discarded the last.
#[derive(Debug)]
pub(crate) struct Scanner {
    pub(crate) commits: Collection,
    /// `None` unless it is open.
    pub(crate) running: Option<Box<RunningScan>>,
}

impl Scanner {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self { commits: Collection::new(catalog), running: None }
    }

    pub(crate) async fn open_replay(
        &mut self,
        replay: &Replay,
        as_of: ClusterTime,
    ) -> Result<(), Fault> {
        let span = Span { since: replay.since, until: None };
        let scan = replay.scan.as_ref().map(Scan::state::<ScanState>).transpose()?;
        let is_due = scan.is_none_or(|scan| scan.cursor == ScanCursor::Backdated);
        let backdated = replay.after.clone().filter(|_| is_due).map(|delivered| {
            let skipped = replay.boundary.history.skipped_through.clone();
            Backdated::new(self.commits.at(View::After(as_of)), span, delivered, skipped)
        });
        self.open(Scope { span, backdated }, as_of, scan).await
    }

    pub(crate) async fn open(
        &mut self,
        scope: Scope,
        as_of: ClusterTime,
        scan: Option<ScanState>,
    ) -> Result<(), Fault> {
        self.close();
        self.commits.verify(&Index::OF_TAPEWORM).await?;
        self.commits.begin_at(as_of);
        let start =
            if scope.backdated.is_some() { ScanCursor::Backdated } else { scope.span.start() };
        let scan = match scan {
            Some(scan) => scan,
            None => ScanState { ceiling: self.ceiling(scope.span).await?, cursor: start },
        };
        self.running = Some(Box::new(RunningScan::new(&self.commits, scope, scan)));
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.running = None;
    }

    /// See [`Source::read`](dispatcher_core::Source::read).
    pub(crate) async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut running =
            self.running.take().ok_or_else(|| Fault::transient("the scan is not open"))?;
        let state = running.state;
        let entries = match running.read(&mut self.commits, max_bytes).await {
            Err(_) if self.commits.take_snapshot_loss() => {
                self.commits.renew_view().await?;
                *running = running.restart(&self.commits, state);
                Vec::new()
            }
            entries => entries?,
        };
        if running.state != state && !entries.is_empty() {
            self.commits.note_progress();
        }
        self.running = (entries.last() != Some(&Entry::End)).then_some(running);
        Ok(entries)
    }

    async fn ceiling(&mut self, span: Span) -> Result<Option<Uuid>, Fault> {
        let filter = span::with_token(Uuid::nil(), span.highest_token());
        let find = doc! { "filter": filter, "sort": { "token": -1 }, "projection": { "token": 1 } };
        let highest = loop {
            match self.commits.first(Index::Token, find.clone()).await {
                Err(_) if self.commits.take_snapshot_loss() => self.commits.renew_view().await?,
                highest => break highest?,
            }
        };
        // The index also lists an array of tokens, which says nothing of the other commits.
        Ok(highest.map(|commit| Commit::read(&commit).token().unwrap_or(span.highest_token())))
    }
}
