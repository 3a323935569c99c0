//! Pauses, resumes and retries feeds, through their stored state.

use std::time::Duration;

use dispatcher_core::Fault;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::adapters::Command;
use crate::feed::Feed;
use crate::feeds::{CONCURRENCY, Feeds};

/// An owner notices a pause within 2 s and stops within 9 s, and the lease of one that has crashed ends.
const STOP_WAIT: Duration = Duration::from_secs(20);
const STOP_POLL: Duration = Duration::from_millis(200);

impl Feed {
    /// Stops the feed cleanly on whichever instance runs it, and keeps it stopped until
    /// [`resume`](Self::resume). It returns once no instance runs the feed.
    pub async fn pause(&self) -> Result<(), Fault> {
        self.command(Command::Pause).await?;
        self.wait_until_stopped(Instant::now() + STOP_WAIT).await
    }

    /// Ends a pause, and does what [`retry`](Self::retry) does.
    pub async fn resume(&self) -> Result<(), Fault> {
        self.command(Command::Resume).await
    }

    /// Has the running instances start the feed again, if it has halted.
    pub async fn retry(&self) -> Result<(), Fault> {
        self.command(Command::Retry).await
    }

    /// Moves the checkpoint and the quarantine from the central state to the feed's own database, and
    /// says whether there was anything to move. It fails while any instance runs the feed.
    pub async fn move_checkpoint_back(&self) -> Result<bool, Fault> {
        self.new_store().move_back().await
    }

    async fn command(&self, command: Command) -> Result<(), Fault> {
        self.new_store().command(command).await
    }

    async fn wait_until_stopped(&self, deadline: Instant) -> Result<(), Fault> {
        let store = self.new_store();
        while let Some(owner) = store.summary().await?.owner {
            if Instant::now() >= deadline {
                return Err(Fault::fatal(format!(
                    "the pause is stored, but {owner:?} still runs the feed"
                ))
                .with_fix(
                    "look at that instance's log, or stop it; an older release knows no pause",
                ));
            }
            sleep(STOP_POLL).await;
        }
        Ok(())
    }
}

impl Feeds {
    /// [`Feed::pause`] for each feed, with its result. The feeds stop at the same time.
    pub async fn pause(&self) -> Vec<(&Feed, Result<(), Fault>)> {
        let stored = self.for_each(|feed| feed.command(Command::Pause)).await;
        let deadline = Instant::now() + STOP_WAIT;
        let stops = stored.into_iter().map(|(feed, stored)| async move {
            (feed, async { stored.and(Ok(feed))?.wait_until_stopped(deadline).await }.await)
        });
        stream::iter(Vec::from_iter(stops)).buffered(CONCURRENCY).collect().await
    }
}
