//! Reads the requests.
//!
//! Registrations and removals share one queue, which has one consumer and is read one request at a
//! time. They thus take effect in the order in which a client sent them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use amqprs::channel::{QueueDeclareArguments, QueueDeleteArguments, QueueUnbindArguments};
use amqprs::{FieldTable, FieldValue};
use dispatcher_amqp_link::{ConfirmLink, ErrorKind, Link, Publication, set_header};
use dispatcher_core::Fault;
use dispatcher_query::{reply, request};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::registrar::{Registrar, Request};
use super::term::Term;
use super::{Setup, backoff};
use crate::amqp::{self, Consumer, Delivery, fault};

const DELIVERY_LIMIT: i64 = 10;
/// A waiting request that does not come within this time has expired.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);
/// Deleting an exchange drops its bindings and tells no consumer, so they are made again this often.
const REBIND_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Intake {
    link: Arc<Link>,
    /// Carries the refusals for `reply_to`. It is another connection, because the broker may close
    /// it over a queue's name or a missing permission.
    refusals: Option<ConfirmLink<()>>,
}

/// Why reading has stopped.
enum Stop {
    /// Another connection may do better.
    Reconnect(Fault),
    EndTerm(Fault),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Reconnect(fault)
    }
}

/// Reads requests, and reconnects when the connection fails. Only a fault of the term ends it.
pub(super) async fn serve(
    first: Intake,
    term: &Term,
    registrar: &Mutex<Registrar<'_>>,
) -> Result<Infallible, Fault> {
    let (handle, queue) = (&term.setup.handle, &term.setup.topology.register_queue);
    let mut backoff = backoff(Duration::from_secs(1));
    let mut intake = Ok(first);
    loop {
        let cause = match intake {
            Ok(intake) => match intake.read(term, registrar).await {
                Err(Stop::Reconnect(cause)) => cause,
                Err(Stop::EndTerm(fault)) => return Err(fault),
            },
            Err(cause) => cause,
        };
        term.board.ask(|engine, _| engine.hold_shared());
        let mut fault = Fault::transient(format!("cannot read requests from {queue:?}: {cause}"));
        if let Some(fix) = cause.fix() {
            fault = fault.with_fix(fix);
        }
        handle.complain(&fault);
        handle.state().intake_fault = Some(fault);
        tokio::time::sleep(backoff.next_wait()).await;
        intake = Intake::listen(&term.setup).await;
    }
}

impl Intake {
    /// Connects, and makes sure that requests are queued.
    pub(super) async fn listen(setup: &Setup) -> Result<Self, Fault> {
        let this = Self::connect(setup, "queryd requests").await?;
        let (topology, queue) = (&setup.topology, &setup.topology.register_queue);
        let mut table = FieldTable::new();
        set_header(&mut table, "x-queue-type", "quorum".into()).map_err(fault)?;
        set_header(&mut table, "x-delivery-limit", FieldValue::l(DELIVERY_LIMIT)).map_err(fault)?;
        let arguments =
            QueueDeclareArguments::durable_client_named(queue).arguments(table).finish();
        let declared = this.link.call(format!("declare {queue:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        declared.await.map_err(fault)?;
        this.bind(setup).await?;
        // Last, because a client binds to it first, and may send its request as soon as it can.
        amqp::declare_exchange(&this.link, &topology.reply_exchange, "direct").await?;
        Ok(this)
    }

    async fn connect(setup: &Setup, name: &str) -> Result<Self, Fault> {
        // The broker then drops a dead replica's consumer about when its lease runs out.
        let heartbeat =
            (setup.lease_ttl / 3).clamp(Duration::from_secs(2), Duration::from_secs(10));
        let broker = setup.broker.clone().heartbeat(heartbeat);
        // Any client can send properties that are not UTF-8, which would end a plain connection.
        let link = broker.open_repairing(name).await.map_err(fault)?;
        Ok(Self { link: Arc::new(link), refusals: None })
    }

    async fn bind(&self, Setup { topology, .. }: &Setup) -> Result<(), Fault> {
        for exchange in [&topology.register_exchange, &topology.remove_exchange] {
            amqp::declare_exchange(&self.link, exchange, "fanout").await?;
            amqp::bind(&self.link, &topology.register_queue, exchange, "").await?;
        }
        Ok(())
    }

    async fn read(
        mut self,
        term: &Term,
        registrar: &Mutex<Registrar<'_>>,
    ) -> Result<Infallible, Stop> {
        Self::drain_remove_queue(term, registrar).await?;
        let (mut requests, waiting) = self.consume(&term.setup.topology.register_queue).await?;
        term.setup.handle.state().intake_fault = None;
        // A waiting request may be from a client that listens for a name and wants another query.
        self.read_backlog(&mut requests, waiting, term, registrar).await?;
        term.board.tell(|engine, now| engine.release_shared(now));
        loop {
            let rebind_at = Instant::now() + REBIND_INTERVAL;
            while Instant::now() < rebind_at
                && let Ok(request) = timeout_at(rebind_at, requests.next()).await
            {
                self.answer(&request?, &requests, term, registrar).await?;
            }
            self.bind(&term.setup).await?;
        }
    }

    /// Carries out the removals that wait in the queue that release 0.1 had for them. They go
    /// before the waiting registrations, since a query too many does less harm than one too few.
    async fn drain_remove_queue(term: &Term, registrar: &Mutex<Registrar<'_>>) -> Result<(), Stop> {
        let (topology, queue) = (&term.setup.topology, &term.setup.topology.remove_queue);
        // On a connection of its own, because the broker closes it if the queue is missing.
        let mut this = Self::connect(&term.setup, "queryd removals").await?;
        match this.link.find_queue(queue).await {
            Err(error) if error.kind() == ErrorKind::Refused(404) => return Ok(()),
            found => found.map_err(fault)?,
        };
        let arguments = QueueUnbindArguments::new(queue, &topology.remove_exchange, "");
        let unbound = this.link.call(format!("unbind {queue:?}"), async move |channel| {
            channel.queue_unbind(arguments).await
        });
        unbound.await.map_err(fault)?;
        let (mut removals, _) = this.consume(queue).await?;
        let mut is_empty = false;
        while !is_empty {
            // Counted first, because the count leaves out a request that is on its way to us.
            is_empty = this.link.find_queue(queue).await.map_err(fault)? == 0;
            this.read_backlog(&mut removals, u32::MAX, term, registrar).await?;
        }
        let arguments = QueueDeleteArguments::new(queue);
        let deleted = this.link.call(format!("delete {queue:?}"), async move |channel| {
            channel.queue_delete(arguments).await
        });
        Ok(deleted.await.map(drop).map_err(fault)?)
    }

    /// Becomes the queue's only consumer, and says how many requests wait. Another consumer may
    /// hold a request, which later ones must not overtake.
    async fn consume(&self, queue: &str) -> Result<(Consumer, u32), Stop> {
        let arguments = QueueDeclareArguments::new(queue).passive(true).finish();
        let found = self.link.call(format!("find {queue:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        let (_, waiting, consumers) = found.await.map_err(fault)?.unwrap_or_default();
        if consumers > 0 {
            let fault = Fault::transient(format!("{queue:?} has another consumer"));
            let fix = "if this lasts, stop the other program that consumes from that queue";
            return Err(Stop::Reconnect(fault.with_fix(fix)));
        }
        Ok((Consumer::start(self.link.clone(), queue, 1).await?, waiting))
    }

    async fn read_backlog(
        &mut self,
        requests: &mut Consumer,
        most: u32,
        term: &Term,
        registrar: &Mutex<Registrar<'_>>,
    ) -> Result<(), Stop> {
        for _ in 0..most {
            let Ok(request) = timeout(BACKLOG_WAIT, requests.next()).await else { break };
            self.answer(&request?, requests, term, registrar).await?;
        }
        Ok(())
    }

    async fn answer(
        &mut self,
        Delivery { tag, exchange, properties, body }: &Delivery,
        requests: &Consumer,
        term: &Term,
        registrar: &Mutex<Registrar<'_>>,
    ) -> Result<(), Stop> {
        let user = given(properties.user_id());
        let correlation_id = given(properties.correlation_id());
        let (name, failure) = match request::address(body) {
            Ok(address) => {
                let request = Request { address: &address, body, user, correlation_id };
                let mut registrar = registrar.lock().await;
                let refusal = match *exchange == term.setup.topology.remove_exchange {
                    true => registrar.remove(&request).await,
                    false => registrar.register(&request).await,
                };
                (Some(address.name), refusal.map_err(Stop::EndTerm)?)
            }
            Err(failure) => {
                term.setup.handle.state().status.refusals += 1;
                (None, Some(failure))
            }
        };
        requests.ack(*tag).await;
        let Some(failure) = failure else { return Ok(()) };
        tracing::debug!(name, user, "refused a request: {failure}");
        let Some(queue) = given(properties.reply_to()) else { return Ok(()) };
        let mut message = amqp::json("", queue, reply::error(name.as_deref(), &failure));
        if let Some(id) = correlation_id {
            message.properties.with_correlation_id(id);
        }
        if let Err(fault) = self.send_refusal(&term.setup, message).await {
            term.setup.handle.complain(&fault);
        }
        Ok(())
    }

    async fn send_refusal(&mut self, setup: &Setup, message: Publication<'_>) -> Result<(), Fault> {
        if let Some(error) = self.refusals.as_ref().and_then(|l| l.link().liveness().failure()) {
            setup.handle.complain(&Fault::transient(format!(
                "a refusal may not have reached its reply_to: {error}"
            )));
            self.refusals = None;
        }
        let link = match &mut self.refusals {
            Some(link) => link,
            None => {
                let link = ConfirmLink::open(&setup.broker, "queryd refusals", |(), _| {});
                self.refusals.insert(link.await.map_err(fault)?)
            }
        };
        link.publish(message, ()).await.map_err(fault)
    }
}

/// Some libraries send an empty string for a property that is not set.
fn given(property: Option<&String>) -> Option<&str> {
    property.map(String::as_str).filter(|text| !text.is_empty())
}
