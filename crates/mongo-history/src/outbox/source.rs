//! A live source of outbox documents, joined with the stored ones that stand in for lost history.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bson::RawDocument;
use dispatcher_core::raw::Fields;
use dispatcher_core::{
    ClusterTime, DocumentId, Entry, Fault, Gap, History, OutboxFields, Position, Replay, Source,
    StorageOrder, Survey, id,
};
use dispatcher_mongo_link::MongoLink;

use super::records;
use super::scan::{OutboxScan, Selection};
use crate::advice::Advice;
use crate::catalog::Catalog;
use crate::collection::View;
use crate::live::Live;
use crate::since_boundary::SinceBoundary;
use crate::span::Span;
use crate::survey;

/// A transaction lasts for 60 s at most by default, and the server ends it within 30 s more. A
/// document that was delivered this many calendar minutes before a position is therefore stored
/// before all that was still uncommitted at the position.
const TRANSACTION_MINUTES: u32 = 3;
/// The most inserts after a replay's boundary that are remembered.
const MAX_LATER_INSERTS: usize = 200_000;

/// Adds surveys and replays to `L`, which only follows the inserts into an outbox.
///
/// `L` keeps [`History::collection`] and [`History::deletes_on_insert`] up to date in its positions.
#[derive(Debug)]
pub struct OutboxSource<L> {
    live: Live<L>,
    scan: OutboxScan,
    /// Whether the feed deletes what it has delivered, so that all that is stored may be missed.
    deletes: bool,
    replay: Option<LaterInserts>,
    /// Whether the position that a replay is for shows a restore from a dump.
    is_restored: bool,
    /// As of the last position that was given.
    storage_order: Option<StorageOrder>,
    /// The election term when the live history was opened, and the time then.
    term: Option<(i64, ClusterTime)>,
}

/// The documents that were inserted after a replay's boundary. A scan that reads a later snapshot
/// leaves them to the live history, since it may have passed an earlier document of their key.
#[derive(Debug)]
struct LaterInserts {
    history: SinceBoundary,
    hasher: RandomState,
    /// A collision would lose a document, so each `_id` has two hashes.
    ids: HashSet<[u64; 2]>,
}

impl<L: Source> OutboxSource<L> {
    /// `live` must follow the same collection. `deletes` says whether the feed deletes each document
    /// that it has delivered.
    pub fn new(
        live: L,
        link: &MongoLink,
        (database, collection): (&str, &str),
        fields: OutboxFields,
        deletes: bool,
    ) -> Self {
        let catalog = Catalog::of_outbox(link.clone(), database, collection);
        Self {
            live: Live::new(live, catalog.clone(), Advice::new(Some(fields.clone()))),
            scan: OutboxScan::new(catalog, fields),
            deletes,
            replay: None,
            is_restored: false,
            storage_order: None,
            term: None,
        }
    }

    /// Stops the warnings about a missing collection, and about what would halt a replay.
    pub fn silence(&mut self) {
        self.live.silence();
    }

    /// The same gap, with only the delivered documents that a replay can safely start after. A feed
    /// that deletes has none, and so replays everything.
    fn with_safe_markers(&self, gap: &Gap) -> Gap {
        let mut gap = gap.clone();
        let (minute, history) = (gap.position.time.seconds / 60, &mut gap.position.history);
        let remembered = history.commits.replace(Arc::default());
        if !self.deletes {
            if let Some(skipped) = history.skipped_through.clone() {
                history.note_commit(skipped, ClusterTime::default());
            }
            let settled = remembered.iter().flat_map(|all| all.iter());
            let settled = settled.filter(|known| known.minute + TRANSACTION_MINUTES <= minute);
            let skipped = history.commits.take().unwrap_or_default();
            history.commits = Some(settled.chain(&*skipped).cloned().collect());
        }
        gap
    }

    /// The document that was the newest at `time`, if the server still has that snapshot.
    async fn newest_at(&mut self, time: ClusterTime) -> Result<Option<DocumentId>, Fault> {
        let mut outbox = self.scan.outbox.at(View::Snapshot(time));
        match records::from_the_end(&mut outbox, 0).await {
            Err(_) if outbox.take_snapshot_loss() => Ok(None),
            newest => Ok(newest?.and_then(|(newest, _)| DocumentId::of(&newest))),
        }
    }

    async fn note_origin(&mut self, position: &Position) -> Result<(), Fault> {
        self.is_restored = self.live.catalog.link.deployment().await?.is_restored_since(position);
        Ok(())
    }

    async fn read_live(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = self.live.read(max_bytes).await?;
        for entry in &mut entries {
            let Entry::Position(position) = entry else { continue };
            if let Some((term, _)) = self.term.take_if(|(_, since)| position.time >= *since) {
                self.storage_order = Some(StorageOrder::SinceTerm { term });
            }
            position.history.storage_order = self.storage_order;
        }
        Ok(entries)
    }

    async fn read_stored(
        &mut self,
        mut later: LaterInserts,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Fault> {
        let mut entries = self.scan.read(max_bytes).await?;
        let Live { source: live, catalog, .. } = &mut self.live;
        if entries.last() == Some(&Entry::End) {
            return later.history.require_same_collection(catalog, live).await.map(|()| entries);
        }
        match self.scan.outbox.view {
            View::Snapshot(time) if time > later.history.boundary.time => {
                later.catch_up(live, time).await?
            }
            // Catching up takes about a second, so it is repeated only where it has to be.
            View::After(time) if self.scan.excludes_new_documents() => {
                later.catch_up(live, time).await?
            }
            View::After(_) => later.catch_up(live, catalog.cluster_time().await?).await?,
            _ => {}
        }
        // The scan would then send a document whose predecessor it has left to the live history.
        if later.ids.len() >= MAX_LATER_INSERTS && !self.scan.ends_at_first_snapshot() {
            return Err(Fault::position_lost("too many documents were inserted during the replay"));
        }
        entries.retain(|entry| !matches!(entry, Entry::Document(document) if later.has(document)));
        self.replay = Some(later);
        Ok(entries)
    }
}

impl<L: Source> Source for OutboxSource<L> {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.replay = None;
        let term = self.live.catalog.link.deployment().await?.term;
        let mut now = self.live.now().await?;
        let Some(newest) = now.history.last_commit().cloned() else {
            now.history.storage_order = term.map(|term| StorageOrder::SinceTerm { term });
            return Ok(now);
        };
        // An open transaction may have stored a document before the newest, so an older one is needed too.
        let seconds = now.time.seconds.saturating_sub(60 * TRANSACTION_MINUTES);
        let earlier = ClusterTime { seconds, increment: 0 };
        now.history.commits = None;
        if let Some(settled) = self.newest_at(earlier).await? {
            now.history.note_commit(settled, earlier);
        }
        now.history.note_commit(newest, now.time);
        now.history.storage_order = self.is_restored.then_some(StorageOrder::Restored);
        Ok(now)
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        if let Some(Gap { position, .. }) = gap {
            self.live.refuse_replaced(&position.history)?;
            refuse_deleting_writer(&self.live.catalog, position)?;
            self.note_origin(position).await?;
        }
        let (mut now, gap) = (self.now().await?, gap.map(|gap| self.with_safe_markers(gap)));
        if let Some(Gap { position: lost, .. }) = &gap {
            let History { commits, storage_order, .. } = &mut now.history;
            *storage_order = storage_order.or(lost.history.storage_order);
            // For a server that keeps its snapshots for too short a time to give an older document.
            let earlier = lost.history.commits.iter().flat_map(|all| all.first());
            if let Some(own) = commits.as_mut().filter(|own| !own.is_empty()) {
                *own = own.iter().chain(earlier).cloned().collect();
            }
        }
        survey::survey(&self.scan.outbox, now, gap.as_ref(), Some(&self.scan.fields)).await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.replay = None;
        self.live.open(from).await?;
        let deployment = self.live.catalog.link.deployment().await?;
        self.term = deployment.term.map(|term| (term, deployment.time));
        self.storage_order = from.history.storage_order;
        Ok(())
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.replay = None;
        self.note_origin(&replay.boundary).await?;
        let as_of = self.live.verify_boundary(replay).await?;
        let history = &replay.boundary.history;
        let mut selection =
            Selection { storage_order: history.storage_order, ..Selection::default() };
        if replay.after.is_some() {
            selection.after.clone_from(&replay.after);
            selection.skipped_through.clone_from(&history.skipped_through);
        } else {
            selection.span = Span { since: replay.since, until: None };
        }
        self.scan.open(selection, as_of, replay.scan.as_ref()).await?;
        let history = SinceBoundary::new(&replay.boundary);
        self.replay =
            Some(LaterInserts { history, hasher: RandomState::new(), ids: HashSet::new() });
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        match self.replay.take() {
            Some(later) => self.read_stored(later, max_bytes).await,
            None => self.read_live(max_bytes).await,
        }
    }
}

impl LaterInserts {
    async fn catch_up(&mut self, live: &mut impl Source, time: ClusterTime) -> Result<(), Fault> {
        while self.ids.len() < MAX_LATER_INSERTS
            && let Some(entries) = self.history.next(live, time).await?
        {
            for entry in entries {
                let Entry::Document(document) = entry else { continue };
                self.ids.extend(self.hashes(&document));
            }
        }
        Ok(())
    }

    fn has(&self, document: &RawDocument) -> bool {
        !self.ids.is_empty() && self.hashes(document).is_some_and(|id| self.ids.contains(&id))
    }

    /// The type is part of the hash, since `1` and `"1"` are two ids.
    fn hashes(&self, document: &RawDocument) -> Option<[u64; 2]> {
        let id = Fields::of(document).pick(["_id"])[0]?;
        let id = (std::mem::discriminant(&id), id::text(id));
        Some([0, 1].map(|salt: u8| self.hasher.hash_one((salt, &id))))
    }
}

fn refuse_deleting_writer(catalog: &Catalog, lost: &Position) -> Result<(), Fault> {
    if !lost.history.deletes_on_insert {
        return Ok(());
    }
    let time = lost.time.to_datetime().try_to_rfc3339_string().unwrap_or_default();
    Err(Fault::fatal(format!(
        "the position at {time} is lost, and a writer of {catalog} inserts and deletes documents in \
         one transaction, so the events that it has written since then are not stored and cannot be \
         recovered"
    ))
    .with_fix(
        "make the writer leave its documents, and set after_delivery = \"delete\" instead; then, to \
         go on without the missed events, run `dispatcherd checkpoint reset --to beginning`",
    )
    .with_summary("its position is lost, and its writer leaves no documents to recover"))
}
