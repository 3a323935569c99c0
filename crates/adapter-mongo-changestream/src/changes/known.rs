//! The collections whose consumers must hear of a change to the whole database.

use std::collections::BTreeSet;
use std::sync::Arc;

use bson::{RawArrayBuf, RawDocumentBuf, cstr};
use dispatcher_core::{Fault, Position};
use dispatcher_mongo_link::MongoLink;

use crate::watch::Watch;

/// The most names that a position keeps, since every save repeats them.
const MAX_NAMES: usize = 1000;

/// A dropped collection stays, since a queue that is bound to its key must still be told of a
/// `dropDatabase`, or of a resync that hides the drop. It is `None` unless the feed publishes the
/// changes of several collections.
#[derive(Debug, Default)]
pub(super) struct KnownCollections(pub(super) Option<Arc<BTreeSet<String>>>);

impl KnownCollections {
    /// The collections that exist, and those that `position` knows.
    pub(super) async fn all(
        link: &MongoLink,
        watch: &Watch,
        position: Option<&Position>,
    ) -> Result<Self, Fault> {
        if watch.collection.is_some() || watch.invalidations.is_some() {
            return Ok(Self(None));
        }
        let known = position.and_then(|position| position.history.collections.as_deref());
        let names = known.into_iter().flatten().cloned().chain(watch.collections(link).await?);
        Ok(Self(Some(Arc::new(names.collect()))))
    }

    /// Like [`all`](Self::all), but limited to the number of names that a position may keep.
    pub(super) async fn to_keep(
        link: &MongoLink,
        watch: &Watch,
        position: Option<&Position>,
    ) -> Result<Self, Fault> {
        match Self::all(link, watch, position).await? {
            Self(Some(names)) if names.len() >= MAX_NAMES => {
                let mut existing = watch.collections(link).await?;
                existing.sort_unstable();
                Ok(Self(Some(Arc::new(existing.into_iter().take(MAX_NAMES).collect()))))
            }
            few => Ok(few),
        }
    }

    pub(super) fn insert(&mut self, name: &str) {
        if let Some(names) = self.0.as_mut().filter(|it| it.len() < MAX_NAMES && !it.contains(name))
        {
            Arc::make_mut(names).insert(name.to_owned());
        }
    }

    pub(super) fn clear(&mut self) {
        self.0 = self.0.as_ref().map(|_| Arc::default());
    }

    /// Adds the names to the event, so that the encoder makes a copy for each collection.
    pub(super) fn list_in(&self, event: &mut RawDocumentBuf) {
        if let Some(names) = &self.0 {
            event.append(
                cstr!("collections"),
                RawArrayBuf::from_iter(names.iter().map(String::as_str)),
            );
        }
    }
}
