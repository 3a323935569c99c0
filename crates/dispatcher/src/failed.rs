//! Lists, redrives and purges a failure queue of the bus.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use dispatcher_bus::{Broker, Connector, Error, FailedMessage, FailedMessages};
use dispatcher_config::Config;
use dispatcher_core::Fault;
use futures_util::FutureExt;

/// The queue in which the bus keeps the messages that one subscriber could not handle.
#[derive(Debug)]
pub struct FailureQueue {
    broker: Broker,
    messages: FailedMessages,
}

/// What [`FailureQueue::redrive`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "a redrive that left something behind says so in `error`"]
pub struct FailedRedrive {
    /// How many messages were moved.
    pub moved: u32,
    /// Why some of the chosen messages were not moved, if so.
    pub error: Option<Fault>,
}

impl FailureQueue {
    /// Connects with the config's `[rabbitmq]`, and reads no other key. `queue` is the name of a
    /// subscriber's queue, or of its failure queue.
    pub async fn open(config: &Config, queue: &str) -> Result<Self, Fault> {
        let builder = Broker::builder(Connector::from_config(config)?, "dispatcherd", "failed");
        let broker = builder.connect().await.map_err(fault)?;
        match broker.find_failed(queue).await {
            Ok(messages) => Ok(Self { broker, messages }),
            Err(error) => {
                broker.shutdown().await;
                Err(fault(error))
            }
        }
    }

    /// The failure queue's name.
    pub fn name(&self) -> &str {
        self.messages.queue().unwrap_or_default()
    }

    /// The name of the subscriber's queue, to which a redrive moves the messages.
    pub fn subscriber_queue(&self) -> &str {
        self.messages.redrive_queue().unwrap_or_default()
    }

    /// How many messages it holds. The broker gives 0 for a quorum queue that is slow to answer.
    pub async fn count(&self) -> Result<u32, Fault> {
        self.messages.count().await.map_err(fault)
    }

    /// The oldest messages, up to `limit`. They stay in the queue. Dropping the future loses no
    /// message, but can change the order of a quorum queue.
    pub async fn list(&self, limit: u32) -> Result<Vec<FailedMessage>, Fault> {
        self.messages.list(limit).await.map_err(fault)
    }

    /// Moves the messages with these ids, or all if `ids` is empty, back to the subscriber's queue.
    /// Once `stop` completes, the rest stay in their order, and that fault is the `error`.
    ///
    /// # Errors
    ///
    /// The broker failed. Some messages may have been moved, and none is lost.
    pub async fn redrive(
        &self,
        ids: &[String],
        stop: impl Future<Output = Fault>,
    ) -> Result<FailedRedrive, Fault> {
        let wanted = BTreeSet::from_iter(ids.iter().map(String::as_str));
        let (mut unseen, mut chosen, is_stopping) = (wanted.clone(), 0, AtomicBool::new(false));
        let choose = |message: &FailedMessage| {
            let id = message.properties.message_id.as_deref();
            let is_chosen = !is_stopping.load(Ordering::Relaxed)
                && (wanted.is_empty() || id.is_some_and(|id| wanted.contains(id)));
            id.map(|id| unseen.remove(id));
            chosen += u32::from(is_chosen);
            is_chosen
        };
        let mut interruption = None;
        let moved = {
            let (mut redrive, mut stop) =
                (pin!(self.messages.redrive_if(choose)), pin!(stop.fuse()));
            loop {
                tokio::select! {
                    moved = &mut redrive => break moved,
                    reason = &mut stop => {
                        is_stopping.store(true, Ordering::Relaxed);
                        interruption = Some(reason);
                    }
                }
            }
        };
        let moved = moved.map_err(|error| {
            fault(error).with_context("the redrive ended early, and no message is lost")
        })?;
        let error = if let Some(reason) = interruption {
            Some(reason.with_fix("run the redrive again for the rest; no message is lost"))
        } else if moved < chosen {
            let cause = format!("{} of the messages could not be copied", chosen - moved);
            Some(Fault::fatal(cause).with_fix("the log says why; they stay in the failure queue"))
        } else {
            (!unseen.is_empty()).then(|| {
                Fault::fatal(format!("{:?} has no message with the id {unseen:?}", self.name()))
                    .with_fix("take the ids from `dispatcherd failed list`")
            })
        };
        Ok(FailedRedrive { moved, error })
    }

    /// Deletes every message, and says how many there were. An ordered subscriber then handles the
    /// messages that it has held behind them.
    pub async fn purge(&self) -> Result<u32, Fault> {
        self.messages.purge().await.map_err(fault)
    }

    /// Closes the connections cleanly.
    pub async fn close(self) {
        self.broker.shutdown().await;
    }
}

fn fault(error: Error) -> Fault {
    error.fix().into_iter().fold(Fault::fatal(error.to_string()), Fault::with_fix)
}
