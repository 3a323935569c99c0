//! Declares a topology on the broker.

use amqprs::channel::{
    ExchangeBindArguments, ExchangeDeclareArguments, ExchangeUnbindArguments, QueueBindArguments,
    QueueDeclareArguments, QueuePurgeArguments, QueueUnbindArguments,
};
use dispatcher_amqp_link::{self as amqp, Link, short};

use super::{AdminLink, Bind, Exchange, Queue, Target, Topology};
use crate::{Error, ErrorKind, properties::table};

/// The reply code for a queue that exists with other arguments.
const INEQUIVALENT: u16 = 406;
/// The reply code for an exclusive queue of another connection.
const LOCKED: u16 = 405;

impl Topology {
    pub(crate) async fn declare(&self, link: &mut AdminLink) -> Result<(), Error> {
        self.declare_exchanges(link).await?;
        self.declare_queues(link).await
    }

    /// Says whether it has found a direct exchange in place of another type.
    pub(crate) async fn declare_exchanges(&self, link: &mut AdminLink) -> Result<bool, Error> {
        let mut has_found_direct = false;
        for exchange in &self.exchanges {
            match exchange.declare(link.get().await?).await {
                Err(error) if exchange.only_if_missing && error.kind() == ErrorKind::Refused => {
                    if link.get().await?.find_exchange(&exchange.name).await.is_err() {
                        return Err(error);
                    }
                    has_found_direct |= error.to_string().contains("current is 'direct'");
                }
                declared => declared?,
            }
        }
        Ok(has_found_direct)
    }

    /// Declares the queues, and the bindings.
    pub(crate) async fn declare_queues(&self, link: &mut AdminLink) -> Result<(), Error> {
        for queue in &self.queues {
            if self.is_worker && self.failed.as_ref() == Some(&queue.name) {
                self.declare_failure_queue(queue, link).await?;
            } else {
                queue.declare(link.get().await?).await?;
            }
        }
        for bind in &self.binds {
            bind.add(link.get().await?).await?;
        }
        Ok(())
    }

    pub(crate) async fn declare_private_queues(&self, link: &Link) -> Result<(), Error> {
        for queue in self.queues.iter().filter(|queue| queue.exclusive) {
            queue.declare(link).await?;
        }
        Ok(())
    }

    /// Whether this connection now owns the route's exclusive lock queue. If not, it has ended.
    pub(crate) async fn declare_lock_queue(&self, link: &Link) -> Result<bool, Error> {
        let lock = Queue::new(self.name_with("lock")).durable(false).exclusive(true);
        lock.declare_unless(LOCKED, link).await
    }

    /// Lifts the delivery limit if the vhost's default type makes it a quorum queue. The worker's
    /// queue, which has been declared already, shows that type.
    async fn declare_failure_queue(
        &self,
        failed: &Queue,
        link: &mut AdminLink,
    ) -> Result<(), Error> {
        let untyped = self.own_queue().filter(|_| self.queue_argument("x-queue-type").is_none());
        let Some(work) = untyped else { return failed.declare(link.get().await?).await };
        let classic = work.clone().argument("x-queue-type", "classic");
        if !classic.declare_unless(INEQUIVALENT, link.get().await?).await? {
            let lifted = failed.clone().without_delivery_limit();
            if lifted.declare_unless(INEQUIVALENT, link.get().await?).await? {
                return Ok(());
            }
            let (queue, fix) = (&failed.name, "give it a policy whose delivery-limit is -1");
            tracing::warn!(
                queue,
                fix,
                "this failure queue has a delivery limit, so it drops a message \
                 that other tools have read and requeued 20 times"
            );
        }
        failed.declare(link.get().await?).await
    }
}

impl Exchange {
    async fn declare(&self, link: &Link) -> Result<(), Error> {
        let name = usable("exchange name", &self.name)?;
        let Some(kind) = &self.kind else {
            return link.find_exchange(name).await.map_err(explain);
        };
        let mut arguments = ExchangeDeclareArguments::new(name, usable("exchange type", kind)?);
        arguments.durable(self.durable).auto_delete(self.auto_delete);
        arguments.arguments(table(&self.arguments)?);
        link.declare_exchange(arguments).await.map_err(explain)
    }
}

impl Queue {
    async fn declare_unless(&self, code: u16, link: &Link) -> Result<bool, Error> {
        let is_expected = || {
            link.liveness().failure().map(amqp::Error::kind) == Some(amqp::ErrorKind::Refused(code))
        };
        match self.declare(link).await {
            Err(_) if is_expected() => Ok(false),
            declared => declared.map(|()| true),
        }
    }

    async fn declare(&self, link: &Link) -> Result<(), Error> {
        let name = usable("queue name", &self.name)?;
        if self.existing {
            return link.find_queue(name).await.map(drop).map_err(explain);
        }
        let mut arguments = QueueDeclareArguments::new(name);
        arguments.durable(self.durable).auto_delete(self.auto_delete).exclusive(self.exclusive);
        arguments.arguments(table(&self.arguments)?);
        let declare = link.call(format!("declare the queue {name:?}"), async move |channel| {
            channel.queue_declare(arguments).await
        });
        declare.await.map(drop).map_err(explain)
    }
}

impl Bind {
    pub(crate) async fn add(&self, link: &Link) -> Result<(), Error> {
        self.change(link, true).await?;
        match self.binding.ignoring_x_headers() {
            Some(binding) => Self { binding, ..self.clone() }.change(link, false).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn remove(&self, link: &Link) -> Result<(), Error> {
        self.change(link, false).await
    }

    async fn change(&self, link: &Link, add: bool) -> Result<(), Error> {
        let (Target::Queue(to) | Target::Exchange(to)) = &self.target;
        let to = usable("name", to)?.to_owned();
        let from = usable("exchange name", &self.source)?.to_owned();
        let key = short("routing pattern", &self.binding.key).map_err(misnamed)?.to_owned();
        let headers = table(&self.binding.arguments)?;
        let to_queue = matches!(self.target, Target::Queue(_));
        let action = format!("{} {to:?} and {from:?}", if add { "bind" } else { "unbind" });
        let change = link.call(action, async move |channel| match (to_queue, add) {
            (true, true) => {
                let bind = QueueBindArguments::new(&to, &from, &key).arguments(headers).finish();
                channel.queue_bind(bind).await
            }
            (true, false) => {
                let bind = QueueUnbindArguments::new(&to, &from, &key).arguments(headers).finish();
                channel.queue_unbind(bind).await
            }
            (false, true) => {
                let bind = ExchangeBindArguments::new(&to, &from, &key).arguments(headers).finish();
                channel.exchange_bind(bind).await
            }
            (false, false) => {
                let mut bind = ExchangeUnbindArguments::new(&to, &from, &key);
                bind.arguments(headers);
                channel.exchange_unbind(bind).await
            }
        });
        change.await.map_err(explain)
    }
}

/// How many consumers a queue has. A quorum queue that is slow to answer appears to have none.
pub(crate) async fn consumers(link: &Link, queue: &str) -> Result<u32, Error> {
    Ok(link.queue_counts(usable("queue name", queue)?).await.map_err(explain)?.consumers)
}

/// How many consumers a queue has, once it answers.
pub(crate) async fn answered_consumers(link: &Link, queue: &str) -> Result<u32, Error> {
    Ok(link.answered_queue_counts(usable("queue name", queue)?).await.map_err(explain)?.consumers)
}

/// Drops a queue's ready messages, and says how many there were.
pub(crate) async fn purge(link: &Link, queue: &str) -> Result<u32, Error> {
    let arguments = QueuePurgeArguments::new(usable("queue name", queue)?);
    let purged = link.call(format!("purge the queue {queue:?}"), async move |channel| {
        channel.queue_purge(arguments).await
    });
    Ok(purged.await.map_err(explain)?.unwrap_or(0))
}

/// RabbitMQ strips line breaks from a name when declaring, and not when publishing.
fn usable<'a>(what: &str, name: &'a str) -> Result<&'a str, Error> {
    if name.is_empty() || name.contains(['\r', '\n']) {
        return Err(Error::config(format!("the {what} {name:?} is empty or holds a line break")));
    }
    short(what, name).map_err(misnamed)
}

fn misnamed(error: amqp::Error) -> Error {
    Error::config(error.message())
}

fn explain(error: amqp::Error) -> Error {
    // The broker closes the connection with an internal error, which would pass for an outage.
    if error.message().contains("transient_nonexcl_queues") {
        let action = error.message().split(": ").next().unwrap_or_default();
        return Error::config(format!(
            "{action}: this broker requires every queue to be durable or \
             exclusive, which is the default from RabbitMQ 4.3 on"
        ))
        .with_fix("leave out `durable(false)`, and use `auto_delete(true)` or the argument `x-expires` for a temporary queue; or add `exclusive(true)`");
    }
    let fix = match error.kind() {
        amqp::ErrorKind::Refused(404) => "create it first, or check its name and the vhost",
        amqp::ErrorKind::Refused(406) if error.message().contains("inequivalent") => {
            "give the route the options that it was first declared with, \
             or delete the exchange or queue on the broker"
        }
        amqp::ErrorKind::Refused(403) if error.message().contains(".failures'") => {
            "let the user configure, write and read the names that start with the queue's name, \
             or use ExistingPattern::dead_letter_only"
        }
        _ => return error.into(),
    };
    Error::from(error).with_fix(fix)
}
