//! A link for publishing that gives back the memory of large messages.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{Confirm, ConfirmLink, Connector, Error, Link, Publication, write_buffer::WriteBuffer};

/// How often an idle link with a large buffer asks whether to give it back.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long publishing pauses for the confirms of all that was sent, so that a busy link is replaced too.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The wait after a pause that was too short, or a connection that could not be opened.
const RETRY_TIME: Duration = Duration::from_secs(5);

/// A [`ConfirmLink`] that moves to a new connection when the old one holds too much memory.
///
/// It moves only when the new connection is open and every message has had its answer, so no message
/// is lost, repeated or reordered. If no connection can be opened, it goes on with the old one. If
/// the new one is to another URI, the link ends in place of moving, so that its owner connects anew.
pub struct PublishLink<T> {
    current: ConfirmLink<T>,
    buffer: WriteBuffer,
    next: Next<T>,
    retry_at: Instant,
    connector: Connector,
    name: String,
    report: Arc<dyn Fn(T, Confirm) + Send + Sync>,
}

/// The connection that is to replace the current one.
enum Next<T> {
    None,
    Opening(AbortOnDropHandle<Result<ConfirmLink<T>, Error>>),
    Open(ConfirmLink<T>),
}

impl<T: Send + 'static> PublishLink<T> {
    /// As [`ConfirmLink::open`].
    pub async fn open(
        connector: &Connector,
        name: &str,
        report: impl Fn(T, Confirm) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (connector, name) = (connector.clone(), name.to_owned());
        let report: Arc<dyn Fn(T, Confirm) + Send + Sync> = Arc::new(report);
        let current = connect(connector.clone(), name.clone(), report.clone()).await?;
        let (buffer, retry_at) = (WriteBuffer::default(), Instant::now());
        Ok(Self { current, buffer, next: Next::None, retry_at, connector, name, report })
    }

    /// The current connection.
    pub fn link(&self) -> &Arc<Link> {
        self.current.link()
    }

    /// Whether every message has had its answer.
    pub fn is_settled(&self) -> bool {
        self.current.is_settled()
    }

    /// Waits until [`Self::is_settled`], or for the link to end. It is cancel-safe.
    pub async fn settled(&self) {
        self.current.settled().await;
    }

    /// Whether the connection holds too much memory. An owner that will not await [`Self::ended`]
    /// should then drop the link.
    pub fn is_due_for_replacement(&self) -> bool {
        self.buffer.is_excess() || !matches!(self.next, Next::None)
    }

    /// Gives up all but the current connection.
    pub fn into_current(self) -> ConfirmLink<T> {
        self.current
    }

    /// As [`ConfirmLink::publish`], except that a cancelled call may have sent its message. Any
    /// pause comes after the message, so that a deadline which the caller has checked still holds.
    pub async fn publish(&mut self, message: Publication, receipt: T) -> Result<(), Error> {
        let bytes = message.body.len();
        self.current.publish(message, receipt).await?;
        self.buffer.write(bytes);
        if self.buffer.is_large() {
            // Boxed, so that this rare step does not swell every call's future.
            Box::pin(self.replace_between_messages()).await;
        }
        Ok(())
    }

    /// Waits for the link to end, and meanwhile replaces the connection when that is due. Its owner
    /// awaits it whenever there is nothing to publish. It is cancel-safe.
    pub async fn ended(&mut self) -> Error {
        loop {
            let liveness = self.link().liveness().clone();
            if !self.buffer.is_large() {
                return liveness.ended().await;
            }
            tokio::select! {
                biased;
                error = liveness.ended() => return error,
                () = Box::pin(self.replace_when_due()) => {}
            }
        }
    }

    async fn replace_when_due(&mut self) {
        loop {
            self.start_opening();
            match self.next {
                Next::None => sleep(CHECK_INTERVAL).await,
                Next::Opening(_) => self.finish_opening().await,
                Next::Open(_) => return self.replace_once_settled().await,
            }
        }
    }

    /// It does not wait for a connection, which can take much longer than a pause.
    async fn replace_between_messages(&mut self) {
        self.start_opening();
        if matches!(&self.next, Next::Opening(task) if task.is_finished()) {
            self.finish_opening().await;
        }
        if matches!(self.next, Next::Open(_))
            && Instant::now() >= self.retry_at
            && timeout(LONGEST_PAUSE, self.replace_once_settled()).await.is_err()
        {
            self.retry_at = Instant::now() + RETRY_TIME;
        }
    }

    fn start_opening(&mut self) {
        if matches!(self.next, Next::None)
            && self.buffer.is_excess()
            && Instant::now() >= self.retry_at
        {
            let link = connect(self.connector.clone(), self.name.clone(), self.report.clone());
            self.next = Next::Opening(AbortOnDropHandle::new(tokio::spawn(link)));
        }
    }

    async fn finish_opening(&mut self) {
        let Next::Opening(task) = &mut self.next else { return };
        match task.await {
            Ok(Ok(link)) => return self.next = Next::Open(link),
            Ok(Err(error)) => tracing::warn!(
                %error,
                connection = self.name,
                "keeping the memory of a large message until a new connection can be opened"
            ),
            Err(_) => {}
        }
        (self.next, self.retry_at) = (Next::None, Instant::now() + RETRY_TIME);
    }

    async fn replace_once_settled(&mut self) {
        self.current.settled().await;
        let Next::Open(next) = std::mem::replace(&mut self.next, Next::None) else { return };
        // The owner has to hear of an ending, since the broker may have lost what was declared.
        if [&self.current, &next].iter().any(|it| it.link().liveness().failure().is_some()) {
            self.retry_at = Instant::now() + RETRY_TIME;
            return;
        }
        // What the owner has declared and learnt may not hold for another broker, vhost or user.
        let peer = next.link().peer();
        if peer != self.link().peer() {
            self.link().end(format!("the connection is moving to {peer}"));
            self.retry_at = Instant::now() + RETRY_TIME;
            return;
        }
        tracing::debug!(
            connection = self.name,
            "replacing the connection to free the memory of a large message"
        );
        let old = std::mem::replace(&mut self.current, next);
        self.buffer = WriteBuffer::default();
        tokio::spawn(async move { old.link().close().await });
    }
}

async fn connect<T: Send + 'static>(
    connector: Connector,
    name: String,
    report: Arc<dyn Fn(T, Confirm) + Send + Sync>,
) -> Result<ConfirmLink<T>, Error> {
    ConfirmLink::open(&connector, &name, move |receipt, confirm| report(receipt, confirm)).await
}
