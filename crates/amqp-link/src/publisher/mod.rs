//! A confirming publisher that reconnects by itself. Its rules are in [`dispatcher_core::publishing`].

mod state;
mod task;

use std::{
    borrow::Borrow,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use dispatcher_core::publishing::{MessageId, Resend};
pub use state::Declare;
use state::{Request, Shared};
use task::PublishTask;
use tokio::{
    sync::oneshot,
    task::{coop::Unconstrained, unconstrained},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Confirm, Connector, Error, Publication, header_frame_size};

/// Publishes on a connection of its own, which a task restores after any loss. Dropping the
/// publisher closes that connection.
pub struct Publisher<D: Declare = ()> {
    shared: Arc<Shared<D>>,
    stop: DropGuard,
    stopped: CancellationToken,
}

/// The broker's answer to one message. It has no time limit. Dropping it cancels the message,
/// which may still arrive if it has been sent.
#[must_use = "dropping it cancels the message"]
pub struct Confirmation<D: Declare = ()> {
    shared: Arc<Shared<D>>,
    /// `None` once there is nothing to cancel.
    id: Option<MessageId>,
    /// Once a task is out of budget, each confirmed call of a joined batch would be polled in vain.
    answer: Unconstrained<oneshot::Receiver<Result<Confirm, D::Error>>>,
}

impl<D: Declare> Publisher<D> {
    /// Makes the first connection, which unlike later ones is tried once. The broker's management
    /// pages show `name`.
    pub async fn open(
        connector: &Connector,
        name: &str,
        resend: Resend,
        declarer: D,
    ) -> Result<Self, Error> {
        let shared = Arc::new(Shared::new(resend));
        let task = PublishTask::open(connector, name, shared.clone(), declarer).await?;
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        tokio::spawn(task.run(stop.clone(), stopped.clone().drop_guard()));
        Ok(Self { shared, stop: stop.drop_guard(), stopped })
    }

    /// Queues a message at once, behind those of earlier calls. It waits there only for as long as
    /// its confirmation is kept, so the number of callers bounds the queue. A caller that does not
    /// await each confirmation waits for [`Self::room`] first.
    pub fn publish(&self, message: impl Into<Arc<D::Message>>) -> Confirmation<D> {
        let message = message.into();
        let Publication { properties, body, .. } = D::Message::borrow(&message);
        let bytes = body.len() + header_frame_size(properties);
        let (reply, answer) = oneshot::channel();
        let request = Request { message, reply };
        let id = self.shared.change(|outbox, _| outbox.push(request, bytes));
        Confirmation { shared: self.shared.clone(), id, answer: unconstrained(answer) }
    }

    /// Whether the messages that wait or are in flight leave room in the window.
    pub fn has_room(&self) -> bool {
        self.shared.inspect(|outbox, _| outbox.has_room()).unwrap_or(true)
    }

    /// Waits until [`Self::has_room`]. It is cancel-safe.
    pub async fn room(&self) {
        loop {
            let changed = self.shared.changed.notified();
            if self.has_room() {
                return;
            }
            changed.await;
        }
    }

    /// How long the oldest unconfirmed message has been in flight, even if it was cancelled.
    pub fn unconfirmed_for(&self) -> Option<Duration> {
        self.shared.inspect(|outbox, now| Some(now.saturating_sub(outbox.unconfirmed_since()?)))?
    }

    /// Why there is no connection.
    pub fn outage(&self) -> Option<Error> {
        self.shared.state().outage.clone()
    }

    /// Closes the connection. Every unanswered message, and every later one, fails with
    /// [`Closed`](crate::ErrorKind::Closed).
    pub async fn close(&self) {
        self.stop.token().cancel();
        self.stopped.cancelled().await;
    }
}

impl<D: Declare> Future for Confirmation<D> {
    type Output = Result<Confirm, D::Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(Pin::new(&mut self.answer).poll(context));
        self.id = None;
        Poll::Ready(answer.unwrap_or_else(|_| Err(Error::closed().into())))
    }
}

impl<D: Declare> Drop for Confirmation<D> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.shared.change(|outbox, _| outbox.cancel(id));
        }
    }
}

impl<D: Declare> fmt::Debug for Publisher<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}
