//! Where messages go, and making sure that it exists.

use amqprs::channel::ExchangeDeclareArguments;
use dispatcher_amqp_link::{Connector, Error, ErrorKind, Link, short};
use dispatcher_core::Fault;

use crate::fault;

/// What [`AmqpPublisher::probe`](crate::AmqpPublisher::probe) found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probe {
    /// The URI that answered, without its password.
    pub peer: String,
    /// The broker's product and version.
    pub server: String,
    /// The state of the exchange, or of the queue.
    pub target: TargetState,
}

/// Whether a publisher's exchange or queue is there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetState {
    /// It exists.
    Exists,
    /// It exists, and the user may not ask whether its type fits.
    ExistsUnverified,
    /// It exists, and its type would halt the feed with this fault.
    Unfit(Fault),
    /// It does not exist.
    Missing,
    /// The broker would not say, for this reason.
    Unknown(Fault),
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Exchange(String),
    Queue(String),
}

impl Target {
    pub(crate) fn check(&self) -> Result<(), Fault> {
        let (what, name) = match self {
            Self::Exchange(name) => ("exchange name", name),
            Self::Queue(name) => ("queue name", name),
        };
        short(what, name).map_err(fault::fatal)?;
        if is_usable(name) {
            return Ok(());
        }
        Err(Fault::fatal(format!("the {what} {name:?} is empty or holds a line break"))
            .with_fix("give a name on one line"))
    }

    pub(crate) async fn exists(&self, link: &Link) -> Result<bool, Error> {
        found(match self {
            Self::Exchange(name) => link.find_exchange(name).await,
            Self::Queue(name) => link.find_queue(name).await.map(drop),
        })
    }
}

/// RabbitMQ strips line breaks from a name when declaring, and not when publishing.
pub(crate) fn is_usable(name: &str) -> bool {
    !name.is_empty() && !name.contains(['\r', '\n'])
}

/// Declares a durable exchange unless one of that name exists. It uses connections of its own,
/// since being told "not found" ends one.
pub(crate) async fn ensure_exchange(
    connector: &Connector,
    connection_name: &str,
    name: &str,
    kind: &str,
) -> Result<(), Error> {
    let link = connector.open(connection_name).await?;
    if found(link.find_exchange(name).await)? {
        link.close().await;
        return Ok(());
    }
    let link = connector.open(connection_name).await?;
    link.declare_exchange(durable(name, kind)).await?;
    link.close().await;
    Ok(())
}

pub(crate) fn durable(name: &str, kind: &str) -> ExchangeDeclareArguments {
    ExchangeDeclareArguments::new(name, kind).durable(true).finish()
}

fn found(lookup: Result<(), Error>) -> Result<bool, Error> {
    match lookup {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Refused(404) => Ok(false),
        Err(error) => Err(error),
    }
}
