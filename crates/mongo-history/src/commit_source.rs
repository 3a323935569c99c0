//! A live source of commits, joined with the stored commits that stand in for lost history.

use dispatcher_core::{
    CollectionId, DocumentId, Entry, Fault, Gap, History, Position, Replay, Source, Survey,
};
use dispatcher_mongo_link::{CollectionMonitor, MongoLink};

use crate::advice::Advice;
use crate::catalog::Catalog;
use crate::collection::View;
use crate::later_writes::LaterWrites;
use crate::scanner::Scanner;
use crate::{commit, survey};

/// Adds surveys and replays to `L`, which only follows the live history.
///
/// `L` keeps [`History::collection`] up to date in its positions, and this keeps the last commits.
#[derive(Debug)]
pub struct CommitSource<L> {
    live: L,
    scanner: Scanner,
    /// As of the last position that was given.
    history: History,
    /// The last commit that was given, until a position follows it.
    last_commit: Option<DocumentId>,
    replay: Option<(Position, LaterWrites)>,
    monitor: CollectionMonitor,
    advice: Advice,
}

impl<L: Source> CommitSource<L> {
    /// `live` must follow the same collection.
    pub fn new(live: L, link: &MongoLink, database: &str, collection: &str) -> Self {
        Self {
            live,
            scanner: Scanner::new(Catalog::new(link.clone(), database, collection)),
            history: History::default(),
            last_commit: None,
            replay: None,
            monitor: CollectionMonitor::new(link, database, collection),
            advice: Advice::new(),
        }
    }

    /// Stops the warnings about a missing collection, and about what would halt a replay.
    pub fn silence(&mut self) {
        self.monitor.silence();
        self.advice.silence();
    }

    async fn advise(&mut self) {
        self.advice.log_if_due(&self.scanner.commits.catalog, self.monitor.is_missing()).await;
    }

    fn catalog(&self) -> &Catalog {
        &self.scanner.commits.catalog
    }

    fn reset(&mut self) {
        self.scanner.close();
        (self.last_commit, self.replay) = (None, None);
    }

    fn refuse_replaced(&self, history: &History) -> Result<(), Fault> {
        if history.collection != CollectionId::Replaced {
            return Ok(());
        }
        Err(self
            .catalog()
            .replaced("a rename or $out replaced it with one whose commits the feed has not seen"))
    }

    async fn read_live(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        self.refuse_replaced(&self.history)?;
        self.monitor.poll(matches!(self.history.collection, CollectionId::Known { .. })).await?;
        self.advise().await;
        let mut entries = self.live.read(max_bytes).await?;
        // An earlier commit serves a position as well, so noting one for each read is enough.
        let last = entries.iter().rposition(|entry| matches!(entry, Entry::Document(_)));
        let mut count = 0;
        for (index, entry) in entries.iter_mut().enumerate() {
            count += 1;
            match entry {
                Entry::Document(commit) if Some(index) == last => {
                    self.last_commit = DocumentId::of(commit);
                }
                Entry::Position(position) => self.note_position(position),
                _ => {}
            }
            // That position is saved, so that the halt outlasts the event's entry in the oplog.
            if self.history.collection == CollectionId::Replaced {
                break;
            }
        }
        entries.truncate(count);
        Ok(entries)
    }

    fn note_position(&mut self, position: &mut Position) {
        let history = &mut self.history;
        history.collection = position.history.collection;
        if history.collection == CollectionId::Missing {
            (history.commits, history.skipped_through) = (Some([].into()), None);
        } else if let Some(id) = self.last_commit.take() {
            history.note_commit(id, position.time);
        }
        position.history.commits.clone_from(&history.commits);
        position.history.skipped_through.clone_from(&history.skipped_through);
    }

    async fn read_stored(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = self.scanner.read(max_bytes).await?;
        let Some((boundary, mut later)) = self.replay.take() else { return Ok(entries) };
        let Some(running) = &mut self.scanner.running else {
            self.require_same_collection(&boundary, later).await?;
            return Ok(entries);
        };
        let is_deletion =
            |entry: &Entry| matches!(entry, Entry::Document(commit) if commit::is_deletion(commit));
        match self.scanner.commits.view {
            View::Snapshot(time) if time > boundary.time => {
                later.catch_up(&mut self.live, time, Some(running.progress())).await?;
            }
            // Catching up with the live history can take seconds, so it is not done for every page.
            View::After(_)
                if !later.has_begun()
                    || running.needs_predecessor_query()
                    || entries.iter().any(is_deletion) =>
            {
                let now = self.scanner.commits.catalog.cluster_time().await?;
                later.catch_up(&mut self.live, now, Some(running.progress().to_end())).await?;
            }
            _ => {}
        }
        running.fetched.retain(|(commit, _)| !later.is_deferred(commit));
        entries
            .retain(|entry| !matches!(entry, Entry::Document(commit) if later.is_deferred(commit)));
        self.replay = Some((boundary, later));
        Ok(entries)
    }

    /// The scan of a collection that has gone ends like any other. Without the collection's id, the
    /// live history tells.
    async fn require_same_collection(
        &mut self,
        boundary: &Position,
        mut later: LaterWrites,
    ) -> Result<(), Fault> {
        let catalog = self.catalog().clone();
        if boundary.history.collection != CollectionId::Unknown {
            return catalog.require_id(boundary.history.collection).await;
        }
        later.catch_up(&mut self.live, catalog.cluster_time().await?, None).await?;
        if later.has_collection_gone {
            return Err(catalog.replaced(
                "the original collection was dropped, renamed or replaced during its replay",
            ));
        }
        Ok(())
    }
}

impl<L: Source> Source for CommitSource<L> {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.reset();
        // A server that is unfit as a whole is named as that, and not by the first query that fails.
        self.catalog().link.deployment().await?;
        self.monitor.verify().await?;
        let history = survey::history(&self.scanner.commits).await?;
        let mut now = self.live.now().await?;
        (now.history.collection, now.history.commits) = (history.collection, history.commits);
        Ok(now)
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        gap.map_or(Ok(()), |gap| self.refuse_replaced(&gap.position.history))?;
        let now = self.now().await?;
        survey::survey(&self.scanner.commits, now, gap).await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.reset();
        self.refuse_replaced(&from.history)?;
        self.monitor.verify().await?;
        let mut from = from.clone();
        // If it has been replaced since, the live history will say so.
        if from.history.collection == CollectionId::Unknown
            && let known @ CollectionId::Known { .. } = self.catalog().id().await?
        {
            from.history.collection = known;
        }
        self.live.open(&from).await?;
        self.history = from.history;
        self.advise().await;
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.reset();
        let boundary = &replay.boundary;
        let deployment = self.catalog().link.deployment().await?;
        if let Err(loss) = deployment.recognize(boundary) {
            // The next replay has a boundary of its own, which knows nothing of this collection.
            self.catalog().refuse_renamed(boundary.history.collection).await?;
            return Err(loss);
        }
        self.catalog().require_id(boundary.history.collection).await?;
        // A boundary can be a step ahead of the clock, where no read is allowed yet.
        self.scanner.open_replay(replay, boundary.time.min(deployment.time)).await?;
        self.replay = Some((boundary.clone(), LaterWrites::since(boundary)));
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        if self.replay.is_some() {
            self.read_stored(max_bytes).await
        } else {
            self.read_live(max_bytes).await
        }
    }
}
