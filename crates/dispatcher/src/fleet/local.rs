//! Looks for pauses, retries and handovers in each feed's own database.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::Control;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::shared::Shared;
use crate::feed::Feed;
use crate::feeds::CONCURRENCY;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn follow_controls(shared: &Shared) -> Infallible {
    let started_at = Instant::now();
    loop {
        sleep(INTERVAL).await;
        let feeds = Vec::from_iter(shared.slots().all.values().map(|it| Arc::clone(&it.feed)));
        stream::iter(feeds).for_each_concurrent(CONCURRENCY, |feed| read(shared, feed)).await;
        #[cfg(feature = "store-mongo")]
        super::handover::even_out(shared, started_at.elapsed()).await;
    }
}

async fn read(shared: &Shared, feed: Arc<Feed>) {
    let control = feed.new_store().control().await;
    let mut slots = shared.slots();
    let Some(slot) = slots.all.get_mut(&feed.id()) else { return };
    let control = control.unwrap_or_else(|fault| {
        // The feed uses the same document, and reports its failures.
        tracing::debug!(feed = feed.name, "{fault}");
        Control { owner: None, successor: None, ..slot.control.clone() }
    });
    if slot.control != control {
        slot.set_control(control);
        shared.changed.notify_one();
    }
}
