//! Evens out the feeds without central state: an instance with too few asks their owners for more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::balance::{self, SETTLING_TIME};
use dispatcher_store_mongo::owner_name;
use futures_util::{StreamExt, stream};

use super::shared::Shared;
use crate::feed::Feed;
use crate::feeds::CONCURRENCY;

/// Call it once the controls have been read. `age` is how long this instance has run.
pub(super) async fn even_out(shared: &Shared, age: Duration) {
    let me = owner_name();
    give_up_requested(shared, &me);
    let wanted = wanted(shared, &me);
    if !wanted.is_empty() && age >= SETTLING_TIME && shared.problems().await.is_empty() {
        stream::iter(wanted).for_each_concurrent(CONCURRENCY, request).await;
    }
}

/// The feed stops cleanly, and starts again on standby.
fn give_up_requested(shared: &Shared, me: &str) {
    for slot in shared.slots().all.values_mut() {
        let leads =
            slot.run.as_ref().is_some_and(|run| !run.is_stopping && run.handle.status().leader);
        if let Some(to) = slot.control.successor.as_deref().filter(|to| leads && *to != me) {
            tracing::info!(feed = slot.feed.name, to, "handing the feed over");
            slot.restart();
            shared.changed.notify_one();
        }
    }
}

/// Each feed to ask for, with its owner.
fn wanted(shared: &Shared, me: &str) -> Vec<(Arc<Feed>, String)> {
    let slots = shared.slots();
    let owners = slots.all.iter().filter(|(_, slot)| slot.should_run()).filter_map(|(id, slot)| {
        Some((id, slot.control.successor.as_deref().or(slot.control.owner.as_deref())?))
    });
    let owners = BTreeMap::from_iter(owners);
    let requests = balance::requests(&me, &owners).into_iter();
    requests.map(|id| (Arc::clone(&slots.all[id].feed), owners[id].to_owned())).collect()
}

async fn request((feed, owner): (Arc<Feed>, String)) {
    let Some(store) = feed.mongo_store() else { return };
    // The feed uses the same document, and reports its failures.
    if let Err(fault) = store.request_handover(&owner).await {
        tracing::debug!(feed = feed.name, "{fault}");
    }
}
