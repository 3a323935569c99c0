//! What a feed of changes sends.

mod config;
mod fields;
mod filter;
mod operation;
mod patterns;

use std::num::NonZeroU32;

use serde::Deserialize;

pub use self::fields::FieldList;
pub(crate) use self::fields::{Reach, Tree};
pub use self::filter::Filter;
pub use self::operation::Operation;
pub use self::patterns::Patterns;

/// What a source of changes gives. By default that is every change, with no images.
///
/// ```
/// use dispatcher_adapter_mongo_changestream::{ChangeOptions, FieldList, FullDocument};
///
/// let mut options = ChangeOptions::default();
/// options.filter = Some(r#"{ "fullDocument.status": "active" }"#.parse()?);
/// options.exclude_fields = Some(FieldList::new(["password", "cards.number"])?);
/// options.full_document = Some(FullDocument::PostImage);
/// # Ok::<(), dispatcher_core::Fault>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChangeOptions {
    /// For a whole database, the collections to watch. `None` is all of them.
    pub collections: Option<Patterns>,
    /// For a whole database, the collections to leave out.
    pub exclude_collections: Option<Patterns>,
    /// The writes to give. `None` is all of them.
    pub operations: Option<Vec<Operation>>,
    /// Which writes and which of a snapshot's documents to give.
    pub filter: Option<Filter>,
    /// The only fields to give, beside `_id`.
    pub include_fields: Option<FieldList>,
    /// The fields never to give.
    pub exclude_fields: Option<FieldList>,
    /// Where an update gets its whole document from. With `None` it has none, unless the filter
    /// reads the document, which is then looked up.
    pub full_document: Option<FullDocument>,
    /// Whether an update, a replace and a delete have the earlier document.
    pub before: bool,
    /// What follows a `resync`, and a rename to a watched name.
    pub on_history_lost: OnHistoryLost,
    /// The most documents that a snapshot reads in a second.
    pub snapshot_rate: Option<NonZeroU32>,
}

/// Where an update gets its whole document from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FullDocument {
    /// The document as it is when the change is read, which can be later than the change.
    Lookup,
    /// The document as the change left it. The collection needs `changeStreamPreAndPostImages`.
    PostImage,
}

/// What consumers get in place of the changes that cannot be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnHistoryLost {
    /// A `resync`, and then every document.
    #[default]
    Snapshot,
    /// A `resync` alone.
    Resync,
}

impl ChangeOptions {
    /// Whether a source of a whole database gives this collection's changes.
    pub fn selects(&self, collection: &str) -> bool {
        let matches = |patterns: &Patterns| patterns.matches(collection);
        self.collections.as_ref().is_none_or(matches)
            && !self.exclude_collections.as_ref().is_some_and(matches)
            && !collection.starts_with("system.")
    }

    pub(crate) fn document_source(&self) -> Option<FullDocument> {
        let is_needed = self.filter.as_ref().is_some_and(Filter::reads_document);
        self.full_document.or(is_needed.then_some(FullDocument::Lookup))
    }

    /// Whether the collections need `changeStreamPreAndPostImages`.
    pub(crate) fn needs_images(&self) -> bool {
        self.before || self.full_document == Some(FullDocument::PostImage)
    }
}
