//! Ends the feed of a dropped database, once it has delivered what was written before the drop.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dispatcher_core::bson::doc;
use dispatcher_core::{ClusterTime, Fault, FaultClass};
use dispatcher_store_mongo::{CentralState, CheckpointView, FleetView};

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
            if let Some(checkpoint) = unowned.filter(|it| has_ended(shared, &id, it))
                && is_confirmed_empty(&feed).await?
                && state.delete(&id, checkpoint).await?
            {
                let (ended, feed) = ("its database was dropped, so the feed has ended", &feed.name);
                match shared.slots().all.get(&id).and_then(|slot| slot.halt.as_ref()) {
                    Some(halt) => tracing::warn!(feed, "{ended} with records undelivered: {halt}"),
                    None => tracing::info!(feed, "{ended}"),
                }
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

/// A replay has nothing left to read, and a poison record can never be sent. After any other halt the
/// oplog may hold records that a corrected config can deliver.
fn has_ended(shared: &Shared, id: &str, checkpoint: &CheckpointView) -> bool {
    let is_final =
        |halt: &Fault| checkpoint.position.is_none() || halt.class() == FaultClass::Poison;
    let slots = shared.slots();
    let slot = slots.all.get(id).filter(|slot| slot.run.is_none());
    slot.is_some_and(|slot| slot.has_finished || slot.halt.as_ref().is_some_and(is_final))
}

/// A database is not listed either when the user has lost its privileges, and its feed must then keep
/// its checkpoint.
async fn is_confirmed_empty(feed: &Feed) -> Result<bool, Fault> {
    let find = doc! { "find": &feed.keys.collection, "projection": { "_id": 1 } };
    match feed.mongo.find_one("look for a dropped database", &feed.keys.database, find).await {
        Err(error) if error.is_refusal() => Ok(false),
        found => Ok(found?.is_none()),
    }
}
