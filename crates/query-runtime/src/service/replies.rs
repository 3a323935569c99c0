//! Publishes the replies, and tells the engine which of them the broker has taken.

use std::convert::Infallible;
use std::sync::Arc;

use dispatcher_amqp_link::{Confirm, Error, ErrorKind, Publisher};
use dispatcher_core::Fault;
use dispatcher_core::publishing::Resend;
use dispatcher_query::engine::{Engine, Outgoing, Ticket};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::SetOnce;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use super::engine::SharedEngine;
use super::fenced::FencedRegistry;
use super::handle::CONFIRM_TIMEOUT;
use super::setup::Setup;
use crate::amqp;

/// How often a notice is sent again after its connection was lost.
const NOTICE_RETRIES: usize = 3;

/// A reply that does not come from a run: a refusal, or a `removed`.
pub(super) struct Notice {
    pub(super) key: String,
    pub(super) body: Vec<u8>,
    pub(super) correlation_id: Option<String>,
    pub(super) is_removal: bool,
}

/// A task waits for each confirm, and the publisher's window bounds the number of those tasks.
pub(super) struct Replies {
    pub(super) publisher: Arc<Publisher>,
    setup: Arc<Setup>,
    engine: Arc<SharedEngine>,
    /// The first error that only a new session can fix, such as a deleted exchange.
    failure: Arc<SetOnce<Error>>,
}

impl Replies {
    pub(super) async fn open(
        setup: &Arc<Setup>,
        engine: &Arc<SharedEngine>,
    ) -> Result<Self, Fault> {
        // In place of a lost reply the engine sends the latest results.
        let publisher = Publisher::open(&setup.broker, "queryd replies", Resend::Never, ()).await?;
        let (setup, engine) = (setup.clone(), engine.clone());
        Ok(Self { publisher: Arc::new(publisher), setup, engine, failure: Arc::default() })
    }

    pub(super) async fn run(&self, registry: &FencedRegistry) -> Result<Infallible, Fault> {
        let mut reservations = FuturesUnordered::new();
        loop {
            let has_work = async {
                self.publisher.room().await;
                self.engine.wait(Engine::next_outgoing_at).await;
            };
            tokio::select! {
                biased;
                error = self.failure.wait() => return Err(error.clone().into()),
                Some(reserved) = reservations.next() => reserved?,
                // A reply is queued with no wait after it is made, so no `removed` can overtake it.
                () = has_work => match self.engine.inspect(Engine::poll_outgoing) {
                    Some(Outgoing::Reply { ticket, body }) => self.reply(ticket, body),
                    Some(Outgoing::Reserve { key, up_to }) => {
                        reservations.push(self.reserve(registry, key, up_to));
                    }
                    None => {}
                }
            }
            // Thousands of replies can be due, and must not hold up the renewal of the lease.
            yield_now().await;
        }
    }

    /// If the notice cannot be sent, the session ends, and the next repeats the notices of conflicts.
    pub(super) async fn notify(&self, notice: Notice) {
        self.publisher.room().await;
        let Notice { key, body, correlation_id, is_removal } = notice;
        let exchange = &self.setup.topology.reply_exchange;
        let message = Arc::new(amqp::json(exchange, &key, body, correlation_id.as_deref()));
        let confirm = self.publisher.publish(message.clone());
        let (publisher, engine) = (Arc::downgrade(&self.publisher), self.engine.clone());
        let failure = self.failure.clone();
        tokio::spawn(async move {
            let mut answer = confirm.await;
            for _ in 0..NOTICE_RETRIES {
                if answer.as_ref().err().is_none_or(is_lasting) {
                    break;
                }
                // A late `removed` would end the clients of the key's next query.
                if is_removal && engine.inspect(|engine, _| engine.sequence(&key)).is_some() {
                    return;
                }
                let Some(confirm) = publisher.upgrade().map(|it| it.publish(message.clone()))
                else {
                    return;
                };
                answer = confirm.await;
            }
            let _ = answer.map_err(|error| failure.set(error));
        });
    }

    /// The broker's `max_message_size`, if a reply has gone over it.
    pub(super) fn size_limit(&self) -> Option<usize> {
        self.failure.get()?.size_limit()
    }

    fn reply(&self, ticket: Ticket, body: Vec<u8>) {
        let message = amqp::json(&self.setup.topology.reply_exchange, &ticket.key, body, None);
        let confirm = timeout(CONFIRM_TIMEOUT, self.publisher.publish(message));
        let (engine, handle) = (self.engine.clone(), self.setup.handle.clone());
        let (publisher, failure) = (Arc::downgrade(&self.publisher), self.failure.clone());
        tokio::spawn(async move {
            let answer = confirm.await;
            match &answer {
                Ok(Ok(_)) => drop(handle.state().late_reply.take_if(|(key, _)| *key == ticket.key)),
                Ok(Err(error)) if is_lasting(error) => drop(failure.set(error.clone())),
                // A lost connection does not show that the queue answers again.
                Ok(Err(_)) => {}
                Err(_) => {
                    handle.state().late_reply = Some((ticket.key.clone(), Instant::now()));
                    // Another instance may be able to connect. An alarm would block that one too.
                    if let Some(outage) = publisher.upgrade().and_then(|it| it.outage())
                        && outage.kind() != ErrorKind::Timeout
                    {
                        let _ = failure.set(outage);
                    }
                }
            }
            let is_taken = matches!(answer, Ok(Ok(Confirm::Taken)));
            handle.state().status.replies += u64::from(is_taken);
            engine.update(|engine, now| engine.settled(&ticket, is_taken, now));
        });
    }

    async fn reserve(
        &self,
        registry: &FencedRegistry,
        key: Arc<str>,
        up_to: i64,
    ) -> Result<(), Fault> {
        let is_stored = registry.reserve(&key, up_to).await?;
        self.engine.update(|engine, now| match engine.sequence(&key) {
            Some(_) if !is_stored => Err(registry.taken_over()),
            _ => {
                engine.reserved(&key, up_to, now);
                Ok(())
            }
        })
    }
}

/// Whether a new connection would meet the same error.
fn is_lasting(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Unpublishable)
}
