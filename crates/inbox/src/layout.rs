//! What one kind of collection must be like.

use bson::Document;

/// The documents and the indexes of one kind of collection.
pub(crate) struct Layout {
    pub(crate) required: Vec<Index>,
    /// Made only where there is a TTL.
    pub(crate) expiring: Option<Index>,
    /// The fields that every document has.
    pub(crate) fields: &'static [&'static str],
    /// The fields that some documents have.
    pub(crate) optional_fields: &'static [&'static str],
    /// The fields, apart from `_id`, by which a user's own index may keep documents unique.
    pub(crate) distinct_fields: &'static [&'static str],
    /// Whether names are still told apart exactly if the collection has a collation.
    pub(crate) allows_collation: bool,
    /// Whether every write finds its document by `_id`, which can then be the shard key.
    pub(crate) allows_sharding: bool,
}

/// An index that the inbox makes.
#[derive(Clone, Default)]
pub(crate) struct Index {
    pub(crate) keys: Document,
    pub(crate) filter: Option<Document>,
    pub(crate) is_unique: bool,
    pub(crate) ttl_seconds: Option<u32>,
    /// Whether queries name it by its keys, so that no other visible index may have them.
    pub(crate) is_hinted: bool,
}

impl Layout {
    pub(crate) fn has_field(&self, name: &str) -> bool {
        self.fields.contains(&name) || self.optional_fields.contains(&name)
    }
}

impl Index {
    pub(crate) fn new(keys: Document) -> Self {
        Self { keys, ..Self::default() }
    }

    pub(crate) fn partial(keys: Document, filter: Document) -> Self {
        Self { filter: Some(filter), ..Self::new(keys) }
    }

    pub(crate) fn hinted(self) -> Self {
        Self { is_hinted: true, ..self }
    }
}
