//! Reads an outbox's stored documents, each key's in order.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use bson::{RawBsonRef, RawDocument, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{
    ClusterTime, DocumentId, Entry, Fault, OutboxFields, Scan, StorageOrder, id,
};
use dispatcher_mongo_link::Deployment;

use super::election::has_inserted_all;
use super::query::{Place, Progress, Query};
use super::records;
use crate::catalog::Catalog;
use crate::collection::{Collection, View};
use crate::index::{Index, index_keys};
use crate::outbox_order::{self, OrderRisk};
use crate::span::Span;

/// A secondary applies up to this many operations in parallel, and can store their documents in any
/// order.
const MARGIN: i64 = 5000;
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
    first_view: View,
    progress: Progress,
    /// `None` at the end.
    query: Option<Query>,
}

/// What decides the order of the documents of each key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OrderedBy {
    /// The order field, or no key has two documents.
    Field,
    Storage,
    /// A document that lacks the order field follows one of its key that has it.
    Nothing,
}

impl OutboxScan {
    pub(crate) fn new(catalog: Catalog, fields: OutboxFields) -> Self {
        let (selection, progress) = Default::default();
        Self {
            outbox: Collection::new(catalog),
            fields,
            selection,
            first_view: View::Latest,
            progress,
            query: None,
        }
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
        self.first_view = self.outbox.view;
        self.start().await
    }

    /// See [`Source::read`](dispatcher_core::Source::read).
    pub(crate) async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let Some(mut query) = self.query.take() else { return Ok(vec![Entry::End]) };
        let is_first_page = !query.has_begun();
        let page = match query.next_page(&mut self.outbox, max_bytes).await {
            Err(_) if self.outbox.take_snapshot_loss() => {
                self.outbox.renew_view().await?;
                return self.start().await.map(|()| Vec::new());
            }
            page => page?,
        };
        // The query's record ids are those of one primary, and its cursor stays on one server.
        let catalog = &self.outbox.catalog;
        if is_first_page && catalog.link.deployment().await?.term != self.progress.term {
            return Err(Fault::transient(format!(
                "cannot scan {catalog}: its primary has changed"
            )));
        }
        let mut reached = None;
        if let Some((last, record)) = page.last() {
            let record = record.filter(|_| self.progress.term.is_some());
            let place = Place::of(last, &self.progress.order_by, record);
            // A new query would start with the first document that has the same values.
            if place.values != self.progress.last.values || self.resumes_exactly(&place) {
                self.outbox.note_progress();
            }
            (self.progress.last, reached) = (place, self.fields.time_of(Fields::of(last)));
        }
        let selected = page.into_iter().filter(|(document, _)| self.selects(document));
        let mut entries = Vec::from_iter(selected.map(|(document, _)| Entry::Document(document)));
        entries.push(Entry::Scanned(Scan::new(&self.progress, reached)?));
        self.query = (!query.has_ended()).then_some(query);
        Ok(entries)
    }

    /// Whether the scan's end keeps out what is inserted after it began, apart from the documents
    /// of transactions that were open then. A version for each key does not rise with time.
    pub(crate) fn excludes_new_documents(&self) -> bool {
        let highest = self.progress.end.values.first().and_then(DocumentId::value);
        self.progress.end.record.is_some()
            || self.fields.order.is_none()
            || matches!(
                highest,
                Some(RawBsonRef::Timestamp(_) | RawBsonRef::DateTime(_) | RawBsonRef::ObjectId(_))
            )
    }

    /// Whether the scan also keeps out what was inserted between its first snapshot and its start.
    pub(crate) fn ends_at_first_snapshot(&self) -> bool {
        self.progress.is_end_of_first_snapshot && self.excludes_new_documents()
    }

    fn resumes_exactly(&self, place: &Place) -> bool {
        place.record.is_some() && place.values.len() == self.progress.order_by.len()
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
        let Some((_, newest)) = records::from_the_end(&mut self.outbox, 0).await? else {
            return Ok(None);
        };
        let is_sharded = deployment.sharded && catalog.is_sharded().await?;
        let newest = newest.filter(|_| !is_sharded);
        // A saved record id holds for one election term, and `mongos` does not tell the term.
        let resumable = newest.filter(|_| deployment.term.is_some());
        let order_by = match &self.fields.order {
            Some(field) => {
                outbox_order::choose_index(&catalog, field, resumable.is_some()).await??
            }
            None if resumable.is_none() => vec!["_id".to_owned()],
            None => Vec::new(),
        };
        self.revise_progress(order_by, deployment.term, resumable).await?;

        let (mut floor, selection) = (0, &self.selection);
        if newest.is_some() {
            let is_exact = outbox_order::is_one_term(&deployment, selection.storage_order);
            let after = records::record_id(&mut self.outbox, selection.after.as_ref()).await?;
            let skipped = records::record_id(&mut self.outbox, selection.skipped_through.as_ref());
            let after = after.map(|id| if is_exact { id } else { id - MARGIN });
            floor = after.max(skipped.await?).unwrap_or(0);
        }
        let query = Query::new(&mut self.outbox, self.progress.clone(), floor, newest).await?;
        if self.fields.key.is_some() && !self.fields.accept_unordered_replay {
            self.require_order(&query, &deployment, newest.is_some()).await?;
        }
        Ok(Some(query))
    }

    /// Starts the scan over if it is new or its index has changed. After an election, drops the saved
    /// record ids.
    async fn revise_progress(
        &mut self,
        order_by: Vec<String>,
        term: Option<i64>,
        newest: Option<i64>,
    ) -> Result<(), Fault> {
        if self.progress.order_by != order_by || self.progress == Progress::default() {
            let mut end = Place { record: newest, ..Place::default() };
            if let Some(first) = order_by.get(..1) {
                let find =
                    doc! { "hint": index_keys(&order_by, 1), "sort": index_keys(&order_by, -1) };
                let highest = self.outbox.first(Index::Id, find).await?;
                end = highest.map_or(end, |highest| Place::of(&highest, first, newest));
            }
            let is_end_of_first_snapshot = self.outbox.view == self.first_view;
            self.progress =
                Progress { order_by, term, end, is_end_of_first_snapshot, ..Progress::default() };
        } else if self.progress.term != term {
            let progress = &mut self.progress;
            (progress.term, progress.last.record, progress.end.record) = (term, None, None);
        }
        Ok(())
    }

    /// Halts unless `query` gives each key's documents in order.
    async fn require_order(
        &mut self,
        query: &Query,
        deployment: &Deployment,
        has_record_ids: bool,
    ) -> Result<(), Fault> {
        let known = self.progress.storage_order.or(self.selection.storage_order);
        let risk = outbox_order::order_risk(deployment, has_record_ids, known);
        if risk.is_none() && self.fields.order.is_none() {
            return Ok(());
        }
        let risk = match (self.search_keys(query.again(&self.outbox)).await?, risk, deployment.term)
        {
            (OrderedBy::Nothing, ..) => OrderRisk::MissingField,
            (OrderedBy::Field, ..) | (_, None, _) => return Ok(()),
            (_, Some(OrderRisk::Election), Some(term))
                if has_inserted_all(&mut self.outbox, deployment.time).await? =>
            {
                self.progress.storage_order = Some(StorageOrder::SinceTerm { term });
                return Ok(());
            }
            (_, Some(risk), _) => risk,
        };
        Err(risk.into_fault(&self.outbox.catalog, self.fields.order.as_ref()))
    }

    /// Looks for the keys that have two documents, of which one has no value to order it by.
    async fn search_keys(&mut self, mut query: Query) -> Result<OrderedBy, Fault> {
        // For each key of such a document, the last one's record id.
        let (hasher, mut unordered) = (RandomState::new(), HashMap::new());
        let (order, mut found) = (self.fields.order.clone(), OrderedBy::Field);
        while !query.has_ended() {
            for (document, record) in query.next_page(&mut self.outbox, SEARCH_BYTES).await? {
                let fields = Fields::of(&document);
                let has_value = order.as_ref().is_some_and(|order| order.get_in(fields).is_some());
                // An index lists the documents that lack its field first.
                if has_value && unordered.is_empty() {
                    return Ok(found);
                }
                let key = self.fields.key_of(fields).filter(|_| self.selects(&document));
                let Some(key) = key.map(|key| hasher.hash_one(id::text(key))) else { continue };
                let earlier = if has_value {
                    unordered.get(&key).copied()
                } else {
                    unordered.insert(key, record)
                };
                let is_too_many = unordered.len() > MAX_KEYS;
                if order.is_none() && (earlier.is_some() || is_too_many) {
                    return Ok(OrderedBy::Storage);
                } else if is_too_many || earlier.is_some_and(|earlier| earlier > record) {
                    return Ok(OrderedBy::Nothing);
                } else if earlier.is_some() {
                    found = OrderedBy::Storage;
                }
            }
        }
        Ok(found)
    }

    fn selects(&self, document: &RawDocument) -> bool {
        let (Selection { span, key, .. }, fields) = (&self.selection, Fields::of(document));
        let has_key =
            |key: &str| self.fields.key_of(fields).is_some_and(|own| id::text(own) == key);
        let time = || self.fields.time_of(fields);
        // An ObjectId and a timestamp hold whole seconds.
        let since = span.since.map(|since| ClusterTime::of_datetime(since).to_datetime());
        key.as_deref().is_none_or(has_key)
            && since.is_none_or(|since| time().is_none_or(|time| time >= since))
            && span.until.is_none_or(|until| time().is_none_or(|time| time <= until))
    }
}
