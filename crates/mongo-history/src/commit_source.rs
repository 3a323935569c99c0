//! A live source of commits, joined with the stored commits that stand in for lost history.

use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Stored, Survey};
use dispatcher_mongo_link::MongoLink;

use crate::advice::Advice;
use crate::catalog::Catalog;
use crate::collection::View;
use crate::later_writes::LaterWrites;
use crate::live::Live;
use crate::scanner::Scanner;
use crate::{commit, shape, survey};

/// Adds surveys and replays to `L`, which only follows the live history.
///
/// `L` keeps [`History::collection`](dispatcher_core::History::collection) up to date in its
/// positions, and this keeps the last commits.
#[derive(Debug)]
pub struct CommitSource<L> {
    live: Live<L>,
    scanner: Scanner,
    replay: Option<LaterWrites>,
}

impl<L: Source> CommitSource<L> {
    /// `live` must follow the same collection.
    pub fn new(live: L, link: &MongoLink, database: &str, collection: &str) -> Self {
        let catalog = Catalog::new(link.clone(), database, collection);
        let scanner = Scanner::new(catalog.clone());
        Self { live: Live::new(live, catalog, Advice::new(None)), scanner, replay: None }
    }

    /// Stops the warnings about a missing collection, and about what would halt a replay.
    pub fn silence(&mut self) {
        self.live.silence();
    }

    fn reset(&mut self) {
        self.scanner.close();
        self.replay = None;
    }

    async fn read_stored(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = self.scanner.read(max_bytes).await?;
        let Some(mut later) = self.replay.take() else { return Ok(entries) };
        let Live { source: live, catalog, .. } = &mut self.live;
        let Some(running) = &mut self.scanner.running else {
            later.history.require_same_collection(catalog, live).await?;
            return Ok(entries);
        };
        let is_deletion =
            |entry: &Entry| matches!(entry, Entry::Document(commit) if commit::is_deletion(commit));
        match self.scanner.commits.view {
            View::Snapshot(time) if time > later.history.boundary.time => {
                later.catch_up(live, time, running.progress()).await?;
            }
            // Catching up with the live history can take seconds, so it is not done for every page.
            View::After(_)
                if !later.history.has_begun
                    || running.needs_predecessor_query()
                    || entries.iter().any(is_deletion) =>
            {
                let now = catalog.cluster_time().await?;
                later.catch_up(live, now, running.progress().to_end()).await?;
            }
            _ => {}
        }
        running.fetched.retain(|(commit, _)| !later.is_deferred(commit));
        entries
            .retain(|entry| !matches!(entry, Entry::Document(commit) if later.is_deferred(commit)));
        self.replay = Some(later);
        Ok(entries)
    }
}

impl<L: Source> Source for CommitSource<L> {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.reset();
        self.live.now().await
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        gap.map_or(Ok(()), |gap| self.live.refuse_replaced(&gap.position.history))?;
        let now = self.now().await?;
        let survey = survey::survey(&self.scanner.commits, now, gap, None).await?;
        // The feed would halt anyway, and this is the more likely cause.
        if gap.is_none() && survey.stored == Stored::Older {
            shape::require_commits(&self.live.catalog).await??;
        }
        Ok(survey)
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset();
        self.live.open(from).await
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.reset();
        let as_of = self.live.verify_boundary(replay).await?;
        self.scanner.open_replay(replay, as_of).await?;
        self.replay = Some(LaterWrites::since(&replay.boundary));
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if self.replay.is_some() {
            self.read_stored(max_bytes).await
        } else {
            self.live.read(max_bytes).await
        }
    }
}
