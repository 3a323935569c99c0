//! Looks for pauses and retries in each feed's own database.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::Phase;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::shared::Shared;
use super::slots::Slot;
use crate::feed::Feed;
use crate::feeds::CONCURRENCY;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn follow_controls(shared: &Shared) -> Infallible {
    loop {
        sleep(INTERVAL).await;
        let feeds = Vec::from_iter(
            shared
                .slots()
                .all
                .values()
                .filter(|it| needs_control(it))
                .map(|it| Arc::clone(&it.feed)),
        );
        stream::iter(feeds).for_each_concurrent(CONCURRENCY, |feed| read(shared, feed)).await;
    }
}

/// A feed that waits for its lease learns of a pause when it asks for that.
fn needs_control(slot: &Slot) -> bool {
    let status = slot.run.as_ref().map(|run| run.handle.status());
    status.is_none_or(|status| status.leader || status.phase == Phase::Paused)
}

async fn read(shared: &Shared, feed: Arc<Feed>) {
    match feed.new_store().control().await {
        Ok(control) => {
            if let Some(slot) =
                shared.slots().all.get_mut(&feed.id()).filter(|it| it.control != control)
            {
                slot.set_control(control);
                shared.changed.notify_one();
            }
        }
        // The feed uses the same document, and reports its failures.
        Err(fault) => tracing::debug!(feed = feed.name, "{fault}"),
    }
}
