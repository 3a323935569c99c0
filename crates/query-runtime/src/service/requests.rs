//! Reads the requests.
//!
//! Registrations and removals share one queue, which has one consumer. They thus take effect in the
//! order in which a client sent them. The requests that have arrived are stored together.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use amqprs::channel::QueueDeclareArguments;
use amqprs::{FieldTable, FieldValue};
use dispatcher_amqp_link::{Delivery, ErrorKind, Link, Publication, Publisher, set_header};
use dispatcher_core::Fault;
use dispatcher_core::publishing::Resend;
use dispatcher_io::Reconnect;
use dispatcher_query::request::{self, Address};
use dispatcher_query::{Failure, reply};
use futures_util::FutureExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::batch::MAX_REQUESTS;
use super::registrar::{Registrar, Request};
use super::session::LeaderSession;
use super::setup::Setup;
use crate::amqp::{self, Consumer};

const DELIVERY_LIMIT: i64 = 10;
/// A waiting request that does not come within this time has expired.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);
/// Deleting an exchange drops its bindings and tells no consumer, so they are made again this often.
const REBIND_INTERVAL: Duration = Duration::from_secs(2);

struct RequestReader<'a> {
    session: &'a LeaderSession,
    registrar: &'a Mutex<Registrar>,
    /// Carries the refusals for `reply_to`. It is another connection, because the broker may close
    /// it over a queue's name or a missing permission.
    refusals: Option<Publisher>,
}

/// Why reading has stopped.
enum Stop {
    /// Another connection may do better.
    Reconnect(Fault),
    EndSession(Fault),
}

impl<E: Into<Fault>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Reconnect(error.into())
    }
}

/// Reads requests, and reconnects when the connection fails. Only a fault of the session ends it.
pub(super) async fn serve(
    first: Arc<Link>,
    session: &LeaderSession,
    registrar: &Mutex<Registrar>,
) -> Result<Infallible, Fault> {
    let (handle, queue) = (&session.setup.handle, &session.setup.topology.register_queue);
    let mut reader = RequestReader { session, registrar, refusals: None };
    let mut reconnect = Reconnect::new(Duration::from_secs(1));
    let mut link = Ok(first);
    loop {
        let cause = match async { reader.read(&link?).await }.await {
            Err(Stop::Reconnect(cause)) => cause,
            Err(Stop::EndSession(fault)) => return Err(fault),
        };
        session.engine.inspect(|engine, _| engine.hold_shared());
        let fault = cause.with_context(format_args!("cannot read requests from {queue:?}"));
        handle.warn(&fault);
        handle.state().request_fault = Some(fault);
        reconnect.wait().await;
        link = listen(&session.setup).await;
    }
}

/// Connects, and makes sure that requests are queued.
pub(super) async fn listen(setup: &Setup) -> Result<Arc<Link>, Fault> {
    let link = connect(setup, "queryd requests").await?;
    let queue = &setup.topology.register_queue;
    let mut table = FieldTable::new();
    set_header(&mut table, "x-queue-type", "quorum".into())?;
    set_header(&mut table, "x-delivery-limit", FieldValue::l(DELIVERY_LIMIT))?;
    let arguments = QueueDeclareArguments::durable_client_named(queue).arguments(table).finish();
    amqp::declare_queue(&link, &format!("declare {queue:?}"), arguments).await?;
    bind(&link, setup).await?;
    Ok(link)
}

impl RequestReader<'_> {
    async fn read(&mut self, link: &Arc<Link>) -> Result<Infallible, Stop> {
        let LeaderSession { setup, engine, .. } = self.session;
        self.drain_remove_queue(setup).await?;
        let (mut requests, waiting) = consume(link, &setup.topology.register_queue).await?;
        setup.handle.state().request_fault = None;
        // A waiting request may be from a client that listens for a name and wants another query.
        self.read_backlog(&mut requests, waiting).await?;
        engine.update(|engine, now| engine.release_shared(now));
        loop {
            let rebind_at = Instant::now() + REBIND_INTERVAL;
            while Instant::now() < rebind_at
                && let Ok(request) = timeout_at(rebind_at, requests.next()).await
            {
                self.answer(request?, &mut requests).await?;
            }
            bind(link, setup).await?;
        }
    }

    /// Carries out the removals that wait in the queue that release 0.1 had for them. They go
    /// before the waiting registrations, since a query too many does less harm than one too few.
    async fn drain_remove_queue(&mut self, setup: &Setup) -> Result<(), Stop> {
        let queue = &setup.topology.remove_queue;
        // On a connection of its own, because the broker closes it if the queue is missing.
        let link = connect(setup, "queryd removals").await?;
        match link.find_queue(queue).await {
            Err(error) if error.kind() == ErrorKind::Refused(404) => return Ok(()),
            found => found?,
        };
        amqp::unbind(&link, queue, &setup.topology.remove_exchange, "").await?;
        let (mut removals, _) = consume(&link, queue).await?;
        let mut is_empty = false;
        while !is_empty {
            // Counted first, because the count leaves out a request that is on its way to us.
            is_empty = link.find_queue(queue).await? == 0;
            self.read_backlog(&mut removals, u32::MAX).await?;
        }
        Ok(amqp::delete_queue(&link, queue).await?)
    }

    async fn read_backlog(&mut self, requests: &mut Consumer, mut left: u32) -> Result<(), Stop> {
        while left > 0
            && let Ok(request) = timeout(BACKLOG_WAIT, requests.next()).await
        {
            left = left.saturating_sub(self.answer(request?, requests).await?);
        }
        Ok(())
    }

    /// Carries out a request and all that have arrived behind it, and says how many those were.
    async fn answer(&mut self, first: Delivery, requests: &mut Consumer) -> Result<u32, Stop> {
        let setup = &self.session.setup;
        let mut registrar = self.registrar.lock().await;
        let (mut next, mut last_tag, mut count) = (Some(first), 0, 0);
        let mut refusals = Vec::new();
        while let Some(delivery) = next {
            let address = request::address(&delivery.body);
            let is_removal = delivery.exchange == setup.topology.remove_exchange;
            if !is_removal
                && address.as_ref().is_ok_and(|address| !registrar.can_add_to_batch(address))
            {
                registrar.commit().await.map_err(Stop::EndSession)?;
                requests.ack(last_tag).await;
            }
            let name = address.as_ref().ok().map(|address| address.name.clone());
            let failure = match address {
                Ok(address) => {
                    let request = request(&address, &delivery);
                    match is_removal {
                        true => registrar.remove(&request).await,
                        false => registrar.register(&request).await.map_err(Stop::EndSession)?,
                    }
                }
                Err(failure) => {
                    setup.handle.state().status.refusals += 1;
                    Some(failure)
                }
            };
            refusals.extend(failure.and_then(|it| refusal(&delivery, name.as_deref(), &it)));
            (last_tag, count) = (delivery.tag, count + 1);
            // A lost connection shows again at the next read, after this batch has been stored.
            let has_room = count < u32::from(MAX_REQUESTS);
            next = has_room.then(|| requests.next().now_or_never()?.ok()).flatten();
        }
        registrar.commit().await.map_err(Stop::EndSession)?;
        drop(registrar);
        requests.ack(last_tag).await;
        for message in refusals {
            if let Err(fault) = self.send_refusal(setup, message).await {
                setup.handle.warn(&fault);
            }
        }
        Ok(count)
    }

    async fn send_refusal(&mut self, setup: &Setup, message: Publication) -> Result<(), Fault> {
        let publisher = match &mut self.refusals {
            Some(publisher) => publisher,
            None => {
                // A `reply_to` that ends the connection would end the next connection too.
                let publisher =
                    Publisher::open(&setup.broker, "queryd refusals", Resend::Never, ());
                self.refusals.insert(publisher.await?)
            }
        };
        if !publisher.has_room() {
            return Err(Fault::transient(
                "the error for a refused request was not sent to its reply_to \
                 queue, because too many earlier errors are unconfirmed",
            ));
        }
        let (confirm, handle) = (publisher.publish(message), setup.handle.clone());
        tokio::spawn(async move {
            if let Err(error) = confirm.await {
                let context =
                    "the error for a refused request may not have reached its reply_to queue";
                handle.warn(&Fault::from(error).with_context(context));
            }
        });
        Ok(())
    }
}

async fn connect(setup: &Setup, name: &str) -> Result<Arc<Link>, Fault> {
    // The broker then drops a dead instance's consumer about when its lease runs out.
    let heartbeat = (setup.lease_ttl / 3).clamp(Duration::from_secs(2), Duration::from_secs(10));
    // Any client can send properties that are not UTF-8, which would end a plain connection.
    Ok(Arc::new(setup.broker.clone().heartbeat(heartbeat).open_repairing(name).await?))
}

async fn bind(link: &Link, Setup { topology, .. }: &Setup) -> Result<(), Fault> {
    for exchange in [&topology.register_exchange, &topology.remove_exchange] {
        amqp::declare_exchange(link, exchange, "fanout").await?;
        amqp::bind(link, &topology.register_queue, exchange, "").await?;
    }
    // Last, because a client binds to it first, and may send its request as soon as it can.
    Ok(amqp::declare_exchange(link, &topology.reply_exchange, "direct").await?)
}

/// Becomes the queue's only consumer, and says how many requests wait. Another consumer may hold a
/// request, which later ones must not overtake.
async fn consume(link: &Arc<Link>, queue: &str) -> Result<(Consumer, u32), Fault> {
    let counts = link.queue_counts(queue).await?;
    if counts.consumers > 0 {
        let fix = "if this lasts, stop the other program that consumes from that queue";
        return Err(Fault::transient(format!("{queue:?} has another consumer")).with_fix(fix));
    }
    Ok((Consumer::start(link.clone(), queue, MAX_REQUESTS).await?, counts.messages))
}

fn request<'a>(
    address: &'a Address,
    Delivery { properties, body, .. }: &'a Delivery,
) -> Request<'a> {
    let (user, correlation_id) = (given(properties.user_id()), given(properties.correlation_id()));
    Request { address, body, user, correlation_id }
}

/// Logs a refusal, and gives the message for the request's `reply_to`, if it has one.
fn refusal(request: &Delivery, name: Option<&str>, failure: &Failure) -> Option<Publication> {
    let properties = &request.properties;
    tracing::debug!(name, user = given(properties.user_id()), "refused a request: {failure}");
    let (queue, correlation_id) =
        (given(properties.reply_to())?, given(properties.correlation_id()));
    Some(amqp::json("", queue, reply::error(name, failure), correlation_id))
}

/// Some libraries send an empty string for a property that is not set.
fn given(property: Option<&String>) -> Option<&str> {
    property.map(String::as_str).filter(|text| !text.is_empty())
}
