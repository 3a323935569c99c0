//! What a publisher shares with its task.

use std::{
    borrow::Borrow,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use dispatcher_core::publishing::{Outbox, Resend};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::{Confirm, Error, Publication};

/// Makes sure that a message's destination exists before the message is sent. `()` does nothing.
pub trait Declare: Send + 'static {
    /// A [`Publication`], with whatever has to be declared for it.
    type Message: Borrow<Publication> + Send + Sync;
    /// The error that callers get.
    type Error: From<Error> + Send;

    /// Runs before each sending of a message, and all later messages wait for it. An error fails
    /// that message alone.
    fn declare(
        &mut self,
        message: &Self::Message,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// There is a new connection, so the broker may have lost what was declared.
    fn reset(&mut self) {}
}

impl Declare for () {
    type Message = Publication;
    type Error = Error;

    async fn declare(&mut self, _: &Publication) -> Result<(), Error> {
        Ok(())
    }
}

pub(super) struct Request<D: Declare> {
    pub(super) message: Arc<D::Message>,
    pub(super) reply: oneshot::Sender<Result<Confirm, D::Error>>,
}

pub(super) struct Shared<D: Declare> {
    state: Mutex<State<D>>,
    pub(super) started: Instant,
    pub(super) changed: Notify,
}

pub(super) struct State<D: Declare> {
    /// `None` once the publisher is closed.
    pub(super) outbox: Option<Outbox<Request<D>>>,
    pub(super) outage: Option<Error>,
}

impl<D: Declare> Request<D> {
    /// It runs the caller's waker, so the outbox must not be locked.
    pub(super) fn answer(self, answer: Result<Confirm, D::Error>) {
        let _ = self.reply.send(answer);
    }
}

impl<D: Declare> Shared<D> {
    pub(super) fn new(resend: Resend) -> Self {
        let state = State { outbox: Some(Outbox::new(resend, fastrand::u64(..))), outage: None };
        Self { state: Mutex::new(state), started: Instant::now(), changed: Notify::new() }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State<D>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls the outbox with the time, unless the publisher is closed.
    pub(super) fn inspect<T>(
        &self,
        call: impl FnOnce(&mut Outbox<Request<D>>, Duration) -> T,
    ) -> Option<T> {
        Some(call(self.state().outbox.as_mut()?, self.started.elapsed()))
    }

    /// As [`Self::inspect`], and then wakes the task and the callers that wait for room.
    pub(super) fn change<T>(
        &self,
        call: impl FnOnce(&mut Outbox<Request<D>>, Duration) -> T,
    ) -> Option<T> {
        let value = self.inspect(call);
        self.changed.notify_waiters();
        value
    }

    /// Dropping the outbox fails each of its messages.
    pub(super) fn close(&self) {
        let closed = State { outbox: None, outage: Some(Error::closed()) };
        let open = std::mem::replace(&mut *self.state(), closed);
        // After the lock is released, since a caller's waker may cancel its message.
        drop(open);
        self.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        sync::OnceLock,
        task::{Context, Wake, Waker},
    };

    use super::*;

    struct LockProbe {
        shared: Shared<()>,
        was_unlocked: OnceLock<bool>,
    }

    impl Wake for LockProbe {
        fn wake(self: Arc<Self>) {
            self.was_unlocked.get_or_init(|| self.shared.state.try_lock().is_ok());
        }
    }

    #[test]
    fn closing_wakes_a_caller_with_the_outbox_unlocked() {
        let shared = Shared::new(Resend::Always);
        let probe = Arc::new(LockProbe { shared, was_unlocked: OnceLock::new() });
        let (exchange, routing_key, mandatory, properties, body) = Default::default();
        let message = Arc::new(Publication { exchange, routing_key, mandatory, properties, body });
        let (reply, answer) = oneshot::channel();
        probe.shared.change(|outbox, _| outbox.push(Request { message, reply }, 1));
        let (answer, waker) = (pin!(answer), Waker::from(probe.clone()));
        assert!(answer.poll(&mut Context::from_waker(&waker)).is_pending());

        probe.shared.close();
        assert_eq!(probe.was_unlocked.get(), Some(&true));
    }
}
