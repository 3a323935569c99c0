//! Reads and moves a feed's checkpoint.

use dispatcher_config::format_time;
use dispatcher_core::{Fault, Progress, Source, Start, StorageOrder};

use crate::adapters::StoredCheckpoint;
use crate::feed::Feed;

/// What [`Feed::reset_checkpoint`] changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reset {
    /// The checkpoint before.
    pub old: StoredCheckpoint,
    /// Its stored text, if the feed refused it. That may be the only record of another feed's position.
    pub old_content: Option<String>,
    /// Where the feed now goes on.
    pub new: Progress,
}

impl Feed {
    /// Reads the checkpoint and its lease, and changes nothing.
    pub async fn checkpoint(&self) -> Result<StoredCheckpoint, Fault> {
        self.new_store().inspect().await.map_err(|fault| self.named(fault))
    }

    /// Moves the checkpoint. It fails while any instance runs the feed and, without `force`, if the
    /// checkpoint is another collection's.
    pub async fn reset_checkpoint(&self, to: Start, force: bool) -> Result<Reset, Fault> {
        if self.publishes_changes() && matches!(to, Start::Time(_)) {
            return Err(Fault::config("past changes cannot be replayed")
                .with_fix("pass --to beginning for a snapshot, or --to now"));
        }
        let mut now = self.new_source().now().await.map_err(|fault| self.named(fault))?;
        if matches!(to, Start::Time(time) if time.timestamp_millis() / 1000 > now.time.seconds.into())
        {
            let now = format_time(now.time.to_datetime());
            return Err(Fault::config(format!(
                "--to is later than MongoDB's last write, at {now}"
            ))
            .with_fix("check the time and its zone, or pass --to now"));
        }
        if self.outbox.is_some() && self.is_restored().await? {
            now.history.storage_order = Some(StorageOrder::Restored);
        }
        let (new, content) = (Progress::starting(to, now), self.store.content(&self.mongo).await);
        let old =
            self.new_store().reset(new.clone(), force).await.map_err(|fault| self.named(fault))?;
        Ok(Reset { old_content: content.filter(|_| old.state.is_err()), old, new })
    }

    /// Whether the checkpoint shows that the data was restored from a dump.
    async fn is_restored(&self) -> Result<bool, Fault> {
        let state = self.checkpoint().await?.state.ok().flatten();
        let Some(position) = state.as_ref().and_then(|state| state.progress.position()) else {
            return Ok(false);
        };
        Ok(self.mongo.deployment().await?.is_restored_since(position))
    }
}

/// Where a feed with this progress goes on, as the end of a sentence.
pub fn describe(progress: &Progress) -> String {
    let time = progress.time().map_or("the beginning".to_owned(), format_time);
    match progress {
        Progress::Live(_) => format!("at {time}"),
        Progress::Replay(_) => format!("with a replay from {time}"),
        _ => format!("with a replay from shortly before {time}"),
    }
}
