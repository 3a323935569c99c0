//! What the server says about the collection itself: its id, its layout and its indexes.
//!
//! All needs only the action `find`, apart from the lists and the id of a collection that has not
//! been seen before.

use bson::{Bson, Document, doc};
use dispatcher_core::{ClusterTime, CollectionId, Fault, RecordKind};
use dispatcher_mongo_link::codes::NAMESPACE_NOT_FOUND;
use dispatcher_mongo_link::{LinkError, MongoLink, Plan, first_batch};
use uuid::Uuid;

const COLLECTION_UUID_MISMATCH: i32 = 361;

/// An index as `listIndexes` shows it.
pub(crate) struct ListedIndex {
    pub(crate) spec: Document,
    pub(crate) is_building: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    pub(crate) link: MongoLink,
    pub(crate) database: String,
    pub(crate) name: String,
    /// What a message calls one of its documents.
    pub(crate) noun: &'static str,
}

impl Catalog {
    pub(crate) fn new(link: MongoLink, database: &str, name: &str) -> Self {
        let noun = RecordKind::Commits.noun();
        Self { link, database: database.to_owned(), name: name.to_owned(), noun }
    }

    pub(crate) fn of_outbox(link: MongoLink, database: &str, name: &str) -> Self {
        Self { noun: RecordKind::Outbox.noun(), ..Self::new(link, database, name) }
    }

    pub(crate) async fn cluster_time(&self) -> Result<ClusterTime, Fault> {
        Ok(self.link.deployment().await?.time)
    }

    /// `Unknown` for a user who may not list the collections.
    pub(crate) async fn id(&self) -> Result<CollectionId, Fault> {
        let listed = match self.list(doc! { "name": &self.name }).await {
            Err(error) if error.is_refusal() => return Ok(CollectionId::Unknown),
            listed => listed?,
        };
        let Some(listed) = listed else { return Ok(CollectionId::Missing) };
        Ok(match listed.get_document("info").ok().and_then(|info| info.get("uuid")) {
            Some(Bson::Binary(id)) => Uuid::from_slice(&id.bytes)
                .map_or(CollectionId::Unknown, |uuid| CollectionId::Known { uuid }),
            _ => CollectionId::Unknown,
        })
    }

    /// Whether the collection that has the name now is the one with this id.
    pub(crate) async fn has_id(&self, uuid: Uuid) -> Result<bool, Fault> {
        match self.id().await? {
            CollectionId::Unknown => {}
            present => return Ok(present == CollectionId::Known { uuid }),
        }
        let id = bson::Uuid::from(uuid);
        let find = doc! { "find": &self.name, "collectionUUID": id, "projection": { "_id": 1 } };
        match self.link.find_one(&format!("identify {self}"), &self.database, find).await {
            Ok(_) => Ok(true),
            Err(error) if error.code() == Some(COLLECTION_UUID_MISMATCH) => Ok(false),
            Err(error) => Err(self.needing_find(error)),
        }
    }

    /// Halts if `id` is known, and is not that of the collection that has the name now.
    pub(crate) async fn require_id(&self, id: CollectionId) -> Result<(), Fault> {
        match id {
            CollectionId::Known { uuid } if !self.has_id(uuid).await? => {
                Err(self.replaced_since(uuid).await?)
            }
            _ => Ok(()),
        }
    }

    /// Halts if the collection with this id is there under another name. Unlike a missing id, that
    /// is no sign of a restore from a dump.
    pub(crate) async fn refuse_renamed(&self, id: CollectionId) -> Result<(), Fault> {
        let CollectionId::Known { uuid } = id else { return Ok(()) };
        match self.name_of(uuid).await? {
            Some(name) if name != self.name => Err(self.replaced_since(uuid).await?),
            _ => Ok(()),
        }
    }

    /// The name that the collection with this id has now, if it exists and the user may know.
    async fn name_of(&self, uuid: Uuid) -> Result<Option<String>, Fault> {
        match self.list(doc! { "info.uuid": bson::Uuid::from(uuid) }).await {
            Err(error) if error.is_refusal() => Ok(None),
            listed => Ok(listed?.and_then(|listed| Some(listed.get_str("name").ok()?.to_owned()))),
        }
    }

    /// The fault that halts a feed whose collection is not the one that it was reading.
    pub(crate) fn replaced(&self, how: &str) -> Fault {
        let noun = self.noun;
        Fault::fatal(format!("{self} is not the collection that the position belongs to: {how}"))
            .with_fix(format!(
                "run `dispatcherd checkpoint reset --to beginning` to send every {noun} of the \
                 new collection, or `--to now` to skip them; `dispatcherd replay --collection \
                 NAME` sends the {noun}s of another collection"
            ))
            .with_summary("its collection was replaced")
    }

    /// The same fault, for a collection that no longer has this id.
    pub(crate) async fn replaced_since(&self, uuid: Uuid) -> Result<Fault, Fault> {
        let noun = self.noun;
        Ok(self.replaced(&match self.name_of(uuid).await? {
            Some(name) => format!(
                "the original collection was renamed to {name:?}, and may hold unsent {noun}s"
            ),
            None => format!(
                "the original collection was dropped, renamed or replaced, and may have held \
                 unsent {noun}s"
            ),
        }))
    }

    pub(crate) async fn is_sharded(&self) -> Result<bool, Fault> {
        let plan = self.explain(Document::new()).await.map_err(|error| self.needing_find(error))?;
        Ok(!plan.stages("SHARDING_FILTER").is_empty())
    }

    /// Whether it stores its documents in the order of their `_id`.
    pub(crate) async fn is_clustered(&self) -> Result<bool, Fault> {
        let plan = self.explain(doc! { "hint": { "_id": 1 } }).await;
        let plan = plan.map_err(|error| self.needing_find(error))?;
        Ok(["CLUSTERED_IXSCAN", "COLLSCAN"].iter().any(|stage| !plan.stages(stage).is_empty()))
    }

    /// `None` for a user who may not list them.
    pub(crate) async fn indexes(&self) -> Result<Option<Vec<ListedIndex>>, Fault> {
        // A collection has at most 64, so the first batch holds them all.
        let list = doc! { "listIndexes": &self.name, "includeBuildUUIDs": true };
        let reply = match self.link.probe(&format!("examine {self}"), &self.database, list).await {
            Err(error) if error.is_refusal() => return Ok(None),
            Err(error) if error.code() == Some(NAMESPACE_NOT_FOUND) => Document::new(),
            reply => reply.map_err(LinkError::into_read_fault)?,
        };
        let listed = first_batch(&reply).map(|entry| {
            let spec = entry.get_document("spec").unwrap_or(entry).clone();
            ListedIndex { spec, is_building: entry.contains_key("buildUUID") }
        });
        Ok(Some(listed.collect()))
    }

    pub(crate) fn needing_find(&self, error: LinkError) -> Fault {
        error.needing(&format!("the action find on {self}")).into_read_fault()
    }

    pub(crate) async fn explain(&self, options: Document) -> Result<Plan, LinkError> {
        let mut find = doc! { "find": &self.name };
        find.extend(options);
        self.link.explain(&format!("examine {self}"), &self.database, find).await
    }

    pub(crate) async fn list(&self, filter: Document) -> Result<Option<Document>, LinkError> {
        let list = doc! { "listCollections": 1, "filter": filter };
        self.link.first_of(&format!("identify {self}"), &self.database, list).await
    }
}

impl std::fmt::Display for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.database, self.name)
    }
}
