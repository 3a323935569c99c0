//! Reads an outbox's stored documents, each key's in order.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use bson::{DateTime, Document, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{
    ClusterTime, DocumentId, Entry, Fault, OutboxFields, Scan, StorageOrder, id,
};
use dispatcher_mongo_link::Cursor;

use super::bounds::{self, MARGIN, Place, Progress, split_record_id, value_at};
use crate::catalog::Catalog;
use crate::collection::{Collection, View};
use crate::index::Index;
use crate::outbox_order;
use crate::span::Span;

/// The search for two documents of one key gives up after this many keys, as if it had found them.
const MAX_KEYS: usize = 200_000;
const SEARCH_BYTES: usize = 256 << 10;

/// Which of the stored documents a scan gives. By default it gives all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// A document that has no time is within every span.
    pub(crate) span: Span,
    pub(crate) key: Option<String>,
    /// A delivered document. Only what is stored after it is given.
    pub(crate) after: Option<DocumentId>,
    /// The margin before `after` ends at this document.
    pub(crate) skipped_through: Option<DocumentId>,
    pub(crate) storage_order: Option<StorageOrder>,
}

/// It begins with a snapshot of a given moment, and takes a new one whenever the server has
/// discarded the last.
#[derive(Debug)]
pub(crate) struct OutboxScan {
    pub(crate) outbox: Collection,
    pub(crate) fields: OutboxFields,
    selection: Selection,
    progress: Progress,
    /// `None` at the end.
    query: Option<Query>,
}

/// One query, and the record ids by which its results are filtered.
#[derive(Debug)]
struct Query {
    options: Document,
    cursor: Cursor,
    has_begun: bool,
    /// The documents up to this record were delivered before the scan.
    floor: i64,
    /// The documents after this record were inserted after the scan began.
    ceiling: i64,
    /// Among the documents with this value, those up to this record have been given.
    given: Option<(Option<DocumentId>, i64)>,
}

impl OutboxScan {
    pub(crate) fn new(catalog: Catalog, fields: OutboxFields) -> Self {
        let (selection, progress) = Default::default();
        Self { outbox: Collection::new(catalog), fields, selection, progress, query: None }
    }

    pub(crate) async fn open(
        &mut self,
        selection: Selection,
        as_of: ClusterTime,
        scan: Option<&Scan>,
    ) -> Result<(), Fault> {
        self.query = None;
        self.selection = selection;
        self.progress = scan.map(Scan::state).transpose()?.unwrap_or_default();
        self.outbox.verify(&[]).await?;
        self.outbox.begin_at(as_of);
        self.start().await
    }

    /// See [`Source::read`](dispatcher_core::Source::read).
    pub(crate) async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let Some(mut query) = self.query.take() else { return Ok(vec![Entry::End]) };
        let page = match self.next_page(&mut query, max_bytes).await {
            Err(_) if self.outbox.take_snapshot_loss() => {
                self.outbox.renew_view().await?;
                return self.start().await.map(|()| Vec::new());
            }
            page => page?,
        };
        let order_by = self.progress.order_by.clone();
        let value = |document| value_at(document, order_by.as_deref()?);
        let mut reached = None;
        if let Some(last) = page.last() {
            self.outbox.note_progress();
            self.progress.last = Place::new(last, value(last)).or(self.progress.last.take());
            reached = self.fields.time_of(Fields::of(last));
        }
        let selected = page.into_iter().filter(|document| self.selects(document));
        let mut entries = Vec::from_iter(selected.map(Entry::Document));
        entries.push(Entry::Scanned(Scan::new(&self.progress, reached)?));
        self.query = query.cursor.is_open().then_some(query);
        Ok(entries)
    }

    /// Whether the view is a later one than the snapshot at `time`, and if so its own time.
    pub(crate) fn view_after(&self, time: ClusterTime) -> Option<ClusterTime> {
        match self.outbox.view {
            View::Snapshot(view) => Some(view).filter(|view| *view > time),
            View::After(view) => Some(view),
            View::Latest => None,
        }
    }

    async fn start(&mut self) -> Result<(), Fault> {
        loop {
            match self.plan().await {
                Err(_) if self.outbox.take_snapshot_loss() => self.outbox.renew_view().await?,
                query => return query.map(|query| self.query = query),
            }
        }
    }

    /// The query that goes on from `progress`, or `None` for an empty collection.
    async fn plan(&mut self) -> Result<Option<Query>, Fault> {
        let catalog = self.outbox.catalog.clone();
        let deployment = catalog.link.deployment().await?;
        let Some((newest, newest_id)) = bounds::from_the_end(&mut self.outbox, 0).await? else {
            return Ok(None);
        };
        let is_sharded = deployment.sharded && catalog.is_sharded().await?;
        let newest_id = newest_id.filter(|_| !is_sharded);
        let order_by = match &self.fields.order {
            Some(field) => Some(outbox_order::require_index(&catalog, field).await??),
            // A query in storage order cannot be resumed there.
            None if deployment.sharded || newest_id.is_none() => Some("_id".to_owned()),
            None => None,
        };
        if self.progress.order_by != order_by || self.progress.end.is_none() {
            let end = self.end(&newest, order_by.as_deref()).await?;
            let last = self.progress.last.take().filter(|_| self.progress.order_by == order_by);
            let term = if last.is_some() { self.progress.term } else { deployment.term };
            self.progress = Progress { order_by, term, last, end };
        }
        let known = self.selection.storage_order;
        let is_same_term = self.progress.term.is_some() && self.progress.term == deployment.term;
        let margins = [outbox_order::is_one_term(&deployment, known), is_same_term]
            .map(|is_exact| if is_exact { 0 } else { MARGIN });
        let query = self.query(newest_id, margins).await?;
        if let Some(why) =
            outbox_order::storage_order_doubt(&deployment, newest_id.is_some(), known)
            && self.fields.key.is_some()
            && !self.fields.accept_unordered_replay
            && self.repeats_a_key(query.again(&self.outbox)).await?
        {
            return Err(outbox_order::no_order(&catalog, self.fields.order.as_ref(), why));
        }
        Ok(Some(query))
    }

    async fn end(
        &mut self,
        newest: &RawDocument,
        path: Option<&str>,
    ) -> Result<Option<Place>, Fault> {
        let Some(path) = path else { return Ok(Place::new(newest, None)) };
        let find = doc! { "hint": { path: 1 }, "sort": { path: -1 } };
        let highest = self.outbox.first(Index::Id, find).await?;
        Ok(Place::new(newest, highest.as_deref().and_then(|highest| value_at(highest, path))))
    }

    /// `newest` is `None` if the collection has no record ids. The margins are those of the
    /// selection's documents and of the progress's.
    async fn query(&mut self, newest: Option<i64>, margins: [i64; 2]) -> Result<Query, Fault> {
        let Self { outbox, selection, progress, .. } = self;
        let Progress { order_by, last, end, .. } = &*progress;
        let mut ids = [None; 4];
        let [last_id, end_id] = [last, end].map(|place| place.as_ref().map(|place| &place.id));
        let wanted =
            [selection.after.as_ref(), selection.skipped_through.as_ref(), last_id, end_id];
        for (found, id) in ids.iter_mut().zip(wanted).filter(|_| newest.is_some()) {
            *found = bounds::record_id(outbox, id).await?;
        }
        let [after, skipped, last_id, end_id] = ids;
        let floor = after.map(|id| id - margins[0]).max(skipped).unwrap_or(0);
        let given = last_id.map(|id| id - margins[1]);
        let mut options = match (order_by, newest) {
            (Some(path), _) => {
                let lowest = match (last, newest) {
                    (Some(last), _) => last.queryable_value(),
                    (None, Some(newest)) if floor > 0 => {
                        bounds::lowest_of_newest(outbox, path, newest - floor).await?
                    }
                    _ => None,
                };
                let mut options = doc! { "hint": { path: 1 }, "sort": { path: 1 } };
                // Unlike `$gte` and `$lte`, these two compare values of different types.
                options
                    .extend(lowest.map(|lowest| ("min".to_owned(), doc! { path: lowest }.into())));
                if let Some(highest) = end.as_ref().and_then(Place::queryable_value) {
                    let is_within = doc! { "$lte": [format!("${path}"), { "$literal": highest }] };
                    options.insert("filter", doc! { "$expr": is_within });
                }
                options
            }
            (None, newest) => {
                let start = floor.max(given.unwrap_or(0));
                let start = (start, ids.contains(&Some(start)));
                bounds::storage_query(outbox, start, newest.unwrap_or(0)).await?
            }
        };
        options.insert("showRecordId", newest.is_some());
        Ok(Query {
            options,
            cursor: outbox.cursor(),
            has_begun: false,
            floor,
            ceiling: end_id.map_or(i64::MAX, |id| id + margins[1]),
            given: last.as_ref().map(|last| last.value.clone()).zip(given),
        })
    }

    /// The next documents that are within the query's bounds.
    async fn next_page(
        &mut self,
        query: &mut Query,
        max_bytes: usize,
    ) -> Result<Vec<RawDocumentBuf>, Fault> {
        let batch = if std::mem::replace(&mut query.has_begun, true) {
            self.outbox.more(&mut query.cursor, max_bytes).await?
        } else {
            self.outbox.open(&mut query.cursor, Index::Oldest, query.options.clone()).await?
        };
        let (order_by, mut page) = (self.progress.order_by.as_deref(), Vec::new());
        let has_record_ids = query.options.get_bool("showRecordId").unwrap_or(false);
        for document in batch {
            let (document, id) =
                if has_record_ids { split_record_id(document) } else { (document, None) };
            match id {
                Some(id) if id > query.ceiling && order_by.is_none() => query.cursor.close(),
                Some(id) if id <= query.floor || id > query.ceiling => {}
                Some(id) if query.has_given(id, &document, order_by) => {}
                _ => page.push(document),
            }
        }
        Ok(page)
    }

    /// Whether two of the documents that only storage would order have the same key.
    async fn repeats_a_key(&mut self, mut query: Query) -> Result<bool, Fault> {
        let (hasher, mut keys) = (RandomState::new(), HashSet::new());
        while !query.has_begun || query.cursor.is_open() {
            for document in self.next_page(&mut query, SEARCH_BYTES).await? {
                let fields = Fields::of(&document);
                // An index lists the documents that lack its field first.
                if self.fields.order.as_ref().is_some_and(|order| order.get_in(fields).is_some()) {
                    return Ok(false);
                }
                let Some(key) = self.fields.key_of(fields).filter(|_| self.selects(&document))
                else {
                    continue;
                };
                if !keys.insert(hasher.hash_one(id::text(key))) || keys.len() > MAX_KEYS {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn selects(&self, document: &RawDocument) -> bool {
        let (Selection { span, key, .. }, fields) = (&self.selection, Fields::of(document));
        let has_key =
            |key: &str| self.fields.key_of(fields).is_some_and(|own| id::text(own) == key);
        let time = || self.fields.time_of(fields);
        // An ObjectId and a timestamp hold whole seconds.
        let second = |time: DateTime| ClusterTime::of_datetime(time).to_datetime();
        key.as_deref().is_none_or(has_key)
            && span.since.is_none_or(|since| time().is_none_or(|time| time >= second(since)))
            && span.until.is_none_or(|until| time().is_none_or(|time| time <= until))
    }
}

impl Query {
    fn again(&self, outbox: &Collection) -> Self {
        let (options, given) = (self.options.clone(), self.given.clone());
        Self { options, cursor: outbox.cursor(), has_begun: false, given, ..*self }
    }

    fn has_given(&self, id: i64, document: &RawDocument, order_by: Option<&str>) -> bool {
        self.given.as_ref().is_some_and(|(value, through)| {
            let own = || value_at(document, order_by?);
            id <= *through && value.as_ref().and_then(DocumentId::value) == own()
        })
    }
}
