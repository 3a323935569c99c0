//! Ends the feed of a dropped database, once it has delivered what was written before the drop.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dispatcher_core::bson::doc;
use dispatcher_core::{ClusterTime, Fault};
use dispatcher_store_mongo::{CentralState, FleetView};

use super::shared::Shared;
use crate::feed::Feed;

/// For each such feed, a time after its database was dropped.
#[derive(Default)]
pub(super) struct Dropped(HashMap<String, ClusterTime>);

impl Dropped {
    /// `listed` was read after `view`.
    pub(super) async fn review(
        &mut self,
        shared: &Shared,
        state: &CentralState,
        view: &FleetView,
        listed: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        let mut dropped = Vec::new();
        for (id, slot) in shared.slots().all.iter_mut().filter(|(_, slot)| slot.feed.is_discovered)
        {
            if slot.feed.is_dropped(listed) {
                dropped.push((id.clone(), Arc::clone(&slot.feed)));
            } else if self.0.remove(id).is_some() {
                // It has been created again, and the feed reads on.
                slot.has_finished = false;
            }
        }
        self.0.retain(|id, _| dropped.iter().any(|(known, _)| known == id));
        for (id, feed) in dropped {
            let dropped_by = match self.0.get(&id) {
                Some(time) => *time,
                None => *self.0.entry(id.clone()).or_insert(feed.mongo.deployment().await?.time),
            };
            let checkpoint = view.checkpoints.get(&id);
            let unowned =
                checkpoint.filter(|it| it.holder.as_ref().is_none_or(|id| !view.ids.contains(id)));
            if let Some(checkpoint) = unowned.filter(|_| has_ended(shared, &id))
                && is_readable(&feed).await?
                && state.delete(&id, checkpoint).await?
            {
                tracing::info!(feed = feed.name, "its database was dropped, so the feed has ended");
            }
            if let Some(slot) = shared.slots().all.get_mut(&id) {
                let position = slot.run.as_ref().and_then(|run| run.handle.status().position);
                slot.has_finished |= position > Some(dropped_by);
                shared.changed.notify_one();
            }
        }
        Ok(())
    }
}

fn has_ended(shared: &Shared, id: &str) -> bool {
    let slots = shared.slots();
    slots.all.get(id).is_some_and(|it| it.run.is_none() && (it.has_finished || it.halt.is_some()))
}

/// A database is not listed either when the user has lost its privileges, and its feed must then keep
/// its checkpoint.
async fn is_readable(feed: &Feed) -> Result<bool, Fault> {
    let find = doc! { "find": &feed.keys.collection, "projection": { "_id": 1 } };
    match feed.mongo.find_one("look for a dropped database", &feed.keys.database, find).await {
        Err(error) if error.is_refusal() => Ok(false),
        found => Ok(found?.is_none()),
    }
}
