//! Publishing with pipelined confirms.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use amqprs::{
    BasicProperties,
    channel::{BasicCancelArguments, BasicPublishArguments, Channel, ConfirmSelectArguments},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    Confirm, Connector, Error, Link, ledger::Ledger, limits::check_header_frame,
    listener::OnConfirm, short,
};

/// One message and where it goes.
#[derive(Clone, Debug)]
pub struct Publication {
    /// Empty for the default exchange.
    pub exchange: String,
    /// May be empty.
    pub routing_key: String,
    /// Whether matching no queue is reported, as [`Confirm::Unroutable`].
    pub mandatory: bool,
    /// The AMQP properties. The message id identifies the message if the broker returns it.
    pub properties: BasicProperties,
    /// The payload.
    pub body: Vec<u8>,
}

/// A [`Link`] in confirm mode. Each message carries a receipt, `T`, which comes back with the
/// broker's answer, or never if the link ends first. The caller bounds how many are in flight.
pub struct ConfirmLink<T> {
    link: Arc<Link>,
    pending: Arc<Pending<T>>,
}

struct Pending<T> {
    ledger: Mutex<Ledger<T>>,
    report: Box<dyn Fn(T, Confirm) + Send + Sync>,
    hasher: RandomState,
    published: Notify,
    settled: Notify,
}

impl<T: Send + 'static> ConfirmLink<T> {
    /// Connects. `report` is called from the connection's task, and must not block.
    pub async fn open(
        connector: &Connector,
        name: &str,
        report: impl Fn(T, Confirm) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let pending = Arc::new(Pending {
            ledger: Mutex::new(Ledger::new()),
            report: Box::new(report),
            hasher: RandomState::new(),
            published: Notify::new(),
            settled: Notify::new(),
        });
        let link = connector.open(name).await?;
        link.state.on_confirm.get_or_init(|| pending.clone());
        link.call("turn on publisher confirms", async |channel| {
            channel.confirm_select(ConfirmSelectArguments::new(false)).await
        })
        .await?;
        if link.secure {
            let flush = flush_overdue(link.channel().clone(), pending.clone());
            let liveness = link.liveness().clone();
            tokio::spawn(async move {
                tokio::select! {
                    () = flush => {}
                    _ = liveness.ended() => {}
                }
            });
        }
        Ok(Self { link: Arc::new(link), pending })
    }

    /// The connection.
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// Whether every message has had its answer.
    pub fn is_settled(&self) -> bool {
        self.pending.ledger().oldest().is_none()
    }

    /// Waits until [`Self::is_settled`], or for the link to end. It is cancel-safe.
    pub(crate) async fn settled(&self) {
        while !self.is_settled() {
            tokio::select! {
                () = self.pending.settled.notified() => {}
                _ = self.link.liveness().ended() => return,
            }
        }
    }

    /// Queues a message. After an `Unpublishable` error or a cancellation nothing was sent, and
    /// the link is as good as before.
    pub async fn publish(&mut self, message: Publication, receipt: T) -> Result<(), Error> {
        let Publication { exchange, routing_key, mandatory, properties, body } = message;
        let link = &self.link;
        short("exchange name", &exchange)?;
        short("routing key", &routing_key)?;
        check_header_frame(&properties, link.frame_max())?;
        if let Some(failure) = link.liveness().failure() {
            return Err(failure.clone());
        }
        let pending = &*self.pending;
        let fingerprint =
            mandatory.then(|| pending.fingerprint(&exchange, &routing_key, &properties));
        let arguments =
            BasicPublishArguments { exchange, routing_key, mandatory, immediate: false };
        // Entered first, since on another thread the confirm can come before the send returns.
        pending.ledger().push(receipt, fingerprint);
        let unsent = Unsent(pending);
        // Lazy, so that a send that does not wait costs no timer.
        let failure = async {
            timeout(link.limit, link.liveness().ended()).await.unwrap_or_else(|_| link.time_out())
        };
        tokio::select! {
            biased;
            Ok(()) = link.channel().basic_publish(properties, body, arguments) => {}
            error = failure => return Err(error),
        }
        std::mem::forget(unsent);
        if link.secure {
            pending.published.notify_one();
        }
        Ok(())
    }
}

/// Keeps our count of delivery tags equal to the broker's when a send fails or is cancelled.
struct Unsent<'a, T>(&'a Pending<T>);

impl<T> Drop for Unsent<'_, T> {
    fn drop(&mut self) {
        self.0.ledger().retract();
    }
}

impl<T> Pending<T> {
    fn ledger(&self) -> MutexGuard<'_, Ledger<T>> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fingerprint(&self, exchange: &str, routing_key: &str, properties: &BasicProperties) -> u64 {
        self.hasher.hash_one((exchange, routing_key, properties.message_id()))
    }
}

impl<T: Send> OnConfirm for Pending<T> {
    fn settled(&self, tag: u64, multiple: bool, taken: bool) {
        let mut ledger = self.ledger();
        ledger.settle(tag, multiple, taken, &self.report);
        if ledger.oldest().is_none() {
            self.settled.notify_one();
        }
    }

    fn returned(&self, exchange: &str, routing_key: &str, properties: &BasicProperties) {
        let fingerprint = self.fingerprint(exchange, routing_key, properties);
        self.ledger().mark_returned(fingerprint);
    }
}

/// amqprs never flushes TLS, so after a full socket the last frames sit in rustls until the next
/// write. While confirms are overdue this writes a frame that the broker ignores.
async fn flush_overdue<T>(channel: Channel, pending: Arc<Pending<T>>) {
    const FIRST_WAIT: Duration = Duration::from_millis(10);
    const LONGEST_WAIT: Duration = Duration::from_millis(500);
    let mut wait = FIRST_WAIT;
    loop {
        let oldest = pending.ledger().oldest();
        if oldest.is_none() {
            pending.published.notified().await;
            continue;
        }
        sleep(wait).await;
        if pending.ledger().oldest() != oldest {
            wait = FIRST_WAIT;
            continue;
        }
        let nothing = BasicCancelArguments { consumer_tag: "flush".to_owned(), no_wait: true };
        if channel.basic_cancel(nothing).await.is_err() {
            return;
        }
        wait = (wait * 2).min(LONGEST_WAIT);
    }
}
