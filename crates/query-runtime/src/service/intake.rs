//! Reads the two queues of requests.
//!
//! Each has its own connection and takes one request at a time. A message that kills a connection
//! thus uses up nobody's deliveries but its own, and is dropped at the queue's limit.

use std::convert::Infallible;
use std::time::Duration;

use amqprs::channel::QueueDeclareArguments;
use amqprs::{FieldTable, FieldValue};
use dispatcher_amqp_link::{ConfirmLink, set_header};
use dispatcher_core::Fault;
use dispatcher_query::{reply, request};
use tokio::sync::Mutex;

use super::registrar::{Registrar, Rejection};
use super::term::Term;
use super::{Setup, backoff};
use crate::amqp::{self, Consumer, Delivery, fault};

const DELIVERY_LIMIT: i64 = 10;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Register,
    Remove,
}

pub(super) struct Intake {
    kind: Kind,
    link: ConfirmLink<()>,
}

impl Kind {
    /// Connects, and makes sure that requests are queued.
    pub(super) async fn listen(self, setup: &Setup) -> Result<Intake, Fault> {
        let (exchange, queue) = self.names(setup);
        let link = ConfirmLink::open(&setup.broker, "queryd requests", |(), _| {});
        let link = link.await.map_err(fault)?;
        let mut table = FieldTable::new();
        set_header(&mut table, "x-queue-type", "quorum".into()).map_err(fault)?;
        set_header(&mut table, "x-delivery-limit", FieldValue::l(DELIVERY_LIMIT)).map_err(fault)?;
        let arguments =
            QueueDeclareArguments::durable_client_named(queue).arguments(table).finish();
        let declared = link.link().call(format!("declare {queue:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        declared.await.map_err(fault)?;
        amqp::bind(link.link(), queue, exchange, "").await?;
        Ok(Intake { kind: self, link })
    }

    fn names(self, Setup { topology, .. }: &Setup) -> (&str, &str) {
        match self {
            Self::Register => (&topology.register_exchange, &topology.register_queue),
            Self::Remove => (&topology.remove_exchange, &topology.remove_queue),
        }
    }
}

/// Outlives its connections, and ends only with a fault of the term.
pub(super) async fn serve(
    first: Intake,
    term: &Term,
    registrar: &Mutex<Registrar<'_>>,
) -> Result<Infallible, Fault> {
    let (kind, handle) = (first.kind, &term.setup.handle);
    let (_, queue) = kind.names(&term.setup);
    let mut backoff = backoff(Duration::from_secs(1));
    let mut intake = Ok(first);
    loop {
        let cause = match intake {
            Ok(intake) => {
                handle.state().deaf.remove(queue);
                intake.read(term, registrar).await?.with_fix(
                    "if this repeats, look for a client that sends headers which are not UTF-8",
                )
            }
            Err(cause) => cause,
        };
        let mut fault = Fault::transient(format!("cannot read requests from {queue:?}: {cause}"));
        if let Some(fix) = cause.fix() {
            fault = fault.with_fix(fix);
        }
        handle.complain(&fault);
        handle.state().deaf.insert(queue.into(), fault);
        tokio::time::sleep(backoff.next_wait()).await;
        intake = kind.listen(&term.setup).await;
    }
}

impl Intake {
    /// Gives the reason why its connection ended.
    async fn read(mut self, term: &Term, registrar: &Mutex<Registrar<'_>>) -> Result<Fault, Fault> {
        let (_, queue) = self.kind.names(&term.setup);
        let mut requests = match Consumer::start(self.link.link().clone(), queue, 1).await {
            Ok(requests) => requests,
            Err(lost) => return Ok(lost),
        };
        loop {
            let request = match requests.next().await {
                Ok(request) => request,
                Err(lost) => return Ok(lost),
            };
            let refusal = self.handle(&request, term, registrar).await?;
            requests.ack(request.tag).await;
            // On this link and after the ack, since the broker may close it over the address.
            if let Some((body, address)) = refusal.zip(given(request.properties.reply_to())) {
                let mut message = amqp::json("", address, body);
                if let Some(id) = given(request.properties.correlation_id()) {
                    message.properties.with_correlation_id(id);
                }
                if let Err(lost) = self.link.publish(message, ()).await {
                    return Ok(fault(lost));
                }
            }
        }
    }

    /// Gives the body of a refusal.
    async fn handle(
        &self,
        Delivery { properties, body, .. }: &Delivery,
        term: &Term,
        registrar: &Mutex<Registrar<'_>>,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let (user, name) = (given(properties.user_id()), request::name(body));
        let outcome = match (&name, self.kind) {
            (Ok(_), Kind::Register) => registrar.lock().await.register(body, user).await,
            (Ok(name), Kind::Remove) => registrar.lock().await.remove(name, user).await,
            (Err(failure), _) => Err(failure.clone().into()),
        };
        let failure = match outcome {
            Ok(()) => return Ok(None),
            Err(Rejection::Refused(failure)) => failure,
            Err(Rejection::Failed(fault)) => return Err(fault),
        };
        let name = name.ok();
        term.setup.handle.state().status.refusals += 1;
        tracing::debug!(name, user, "refused a request: {failure}");
        let refusal = reply::error(name.as_deref(), &failure);
        if let Some(name) = &name {
            term.outbox.notify(name, refusal.clone(), given(properties.correlation_id())).await?;
        }
        Ok(Some(refusal))
    }
}

/// Some libraries send an empty string for a property that is not set.
fn given(property: Option<&String>) -> Option<&str> {
    property.map(String::as_str).filter(|text| !text.is_empty())
}
