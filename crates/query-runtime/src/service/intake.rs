//! Reads the requests.
//!
//! Registrations and removals share one queue, which has one consumer and is read one request at a
//! time. They thus take effect in the order in which a client sent them. A message that kills the
//! connection uses up nobody's deliveries but its own, and is dropped at the queue's limit.

use std::convert::Infallible;
use std::time::Duration;

use amqprs::channel::{QueueDeclareArguments, QueueDeleteArguments, QueueUnbindArguments};
use amqprs::{FieldTable, FieldValue};
use dispatcher_amqp_link::{ConfirmLink, ErrorKind, set_header};
use dispatcher_core::Fault;
use dispatcher_query::{reply, request};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::registrar::{Registrar, Request};
use super::term::Term;
use super::{Setup, backoff};
use crate::amqp::{self, Consumer, Delivery, fault};

const DELIVERY_LIMIT: i64 = 10;
/// A waiting request that does not come within this time has expired.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Intake {
    link: ConfirmLink<()>,
}

/// Why reading has stopped.
enum Stop {
    /// Another connection may do better.
    Reconnect(Fault),
    EndTerm(Fault),
}

/// Outlives its connections, and ends only with a fault of the term.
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
        // The broker then drops a dead replica's consumer about when its lease runs out.
        let heartbeat = (setup.lease_ttl / 3).min(Duration::from_secs(10));
        let broker = setup.broker.clone().heartbeat(heartbeat.max(Duration::from_secs(2)));
        let link =
            ConfirmLink::open(&broker, "queryd requests", |(), _| {}).await.map_err(fault)?;
        let (topology, queue) = (&setup.topology, &setup.topology.register_queue);
        let mut table = FieldTable::new();
        set_header(&mut table, "x-queue-type", "quorum".into()).map_err(fault)?;
        set_header(&mut table, "x-delivery-limit", FieldValue::l(DELIVERY_LIMIT)).map_err(fault)?;
        let arguments =
            QueueDeclareArguments::durable_client_named(queue).arguments(table).finish();
        let declared = link.link().call(format!("declare {queue:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        declared.await.map_err(fault)?;
        for exchange in [&topology.register_exchange, &topology.remove_exchange] {
            amqp::bind(link.link(), queue, exchange, "").await?;
        }
        // Last, because a client binds to it first, and may send its request as soon as it can.
        amqp::declare_exchange(link.link(), &topology.reply_exchange, "direct").await?;
        Ok(Self { link })
    }

    async fn read(
        mut self,
        term: &Term,
        registrar: &Mutex<Registrar<'_>>,
    ) -> Result<Infallible, Stop> {
        Self::empty_remove_queue(term, registrar).await?;
        let (mut requests, waiting) = self.consume(&term.setup.topology.register_queue).await?;
        term.setup.handle.state().intake_fault = None;
        // A waiting request may be from a client that listens for a name and wants another query.
        self.read_backlog(&mut requests, waiting, term, registrar).await?;
        term.board.tell(|engine, now| engine.release_shared(now));
        loop {
            let request = requests.next().await.map_err(lost)?;
            self.answer(&request, &requests, term, registrar).await?;
        }
    }

    /// Carries out the removals that wait in the queue that release 0.1 had for them. They go
    /// before the waiting registrations, since a query too many does less harm than one too few.
    async fn empty_remove_queue(term: &Term, registrar: &Mutex<Registrar<'_>>) -> Result<(), Stop> {
        let (topology, queue) = (&term.setup.topology, &term.setup.topology.remove_queue);
        // On a connection of its own, because the broker closes it if the queue is missing.
        let link = ConfirmLink::open(&term.setup.broker, "queryd removals", |(), _| {}).await;
        let mut this = Self { link: link.map_err(refused)? };
        match this.link.link().find_queue(queue).await {
            Err(error) if error.kind() == ErrorKind::Refused(404) => return Ok(()),
            found => found.map_err(refused)?,
        };
        let arguments = QueueUnbindArguments::new(queue, &topology.remove_exchange, "");
        let unbound = this.link.link().call(format!("unbind {queue:?}"), async move |channel| {
            channel.queue_unbind(arguments).await
        });
        unbound.await.map_err(refused)?;
        let (mut removals, _) = this.consume(queue).await?;
        let mut is_empty = false;
        while !is_empty {
            // Counted first, because the count leaves out a request that is on its way to us.
            is_empty = this.link.link().find_queue(queue).await.map_err(refused)? == 0;
            this.read_backlog(&mut removals, u32::MAX, term, registrar).await?;
        }
        let arguments = QueueDeleteArguments::new(queue);
        let deleted = this.link.link().call(format!("delete {queue:?}"), async move |channel| {
            channel.queue_delete(arguments).await
        });
        deleted.await.map(drop).map_err(refused)
    }

    /// Becomes the queue's only consumer, and says how many requests wait. Another consumer may
    /// hold a request, which later ones must not overtake.
    async fn consume(&self, queue: &str) -> Result<(Consumer, u32), Stop> {
        let arguments = QueueDeclareArguments::new(queue).passive(true).finish();
        let found = self.link.link().call(format!("find {queue:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        let (_, waiting, consumers) = found.await.map_err(refused)?.unwrap_or_default();
        if consumers > 0 {
            let fault = Fault::transient(format!("{queue:?} has another consumer"));
            let fix = "if this lasts, stop the other program that consumes from that queue";
            return Err(Stop::Reconnect(fault.with_fix(fix)));
        }
        Ok((Consumer::start(self.link.link().clone(), queue, 1).await.map_err(lost)?, waiting))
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
            self.answer(&request.map_err(lost)?, requests, term, registrar).await?;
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
        // On this link and after the ack, since the broker may close it over the queue's name.
        let Some(queue) = given(properties.reply_to()) else { return Ok(()) };
        let mut message = amqp::json("", queue, reply::error(name.as_deref(), &failure));
        if let Some(id) = correlation_id {
            message.properties.with_correlation_id(id);
        }
        self.link.publish(message, ()).await.map_err(refused)
    }
}

fn lost(cause: Fault) -> Stop {
    let fix = "if this repeats, look for a client that sends headers which are not UTF-8";
    Stop::Reconnect(cause.with_fix(fix))
}

fn refused(error: dispatcher_amqp_link::Error) -> Stop {
    Stop::Reconnect(fault(error))
}

/// Some libraries send an empty string for a property that is not set.
fn given(property: Option<&String>) -> Option<&str> {
    property.map(String::as_str).filter(|text| !text.is_empty())
}
