//! Whether an existing exchange routes as the publisher expects.

use dispatcher_amqp_link::{Connector, Error, ErrorKind, Link};
use dispatcher_core::Fault;

use crate::{fault, target};

/// The built-in types that route without looking at the key.
const IGNORING_KEYS: [&str; 2] = ["fanout", "headers"];

/// What a publisher needs of its exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ExchangeType {
    Any,
    /// Any that does not ignore routing keys.
    ByKey,
    Exactly(String),
}

/// The broker's answer to a declare of an exchange that exists.
enum Comparison {
    Same,
    /// With the type that it has, unless the reply was cut short before that.
    Different(Option<String>),
    /// The user may not configure the exchange.
    NotAllowed,
}

impl ExchangeType {
    /// What a missing exchange is declared as.
    pub(crate) fn to_declare(&self) -> &str {
        match self {
            Self::Any => "headers",
            Self::ByKey => "topic",
            Self::Exactly(kind) => kind,
        }
    }

    /// Fails with a fatal fault if the existing exchange `name` is of an unfit type, and otherwise
    /// says whether the broker would tell. AMQP has no way to ask but to declare it again.
    ///
    /// It asks on `spare`, which a refusal ends, or else on a new connection.
    pub(crate) async fn verify(
        &self,
        connector: &Connector,
        connection_name: &str,
        spare: Option<&Link>,
        name: &str,
    ) -> Result<bool, Fault> {
        let compare = async |kind| compare(connector, connection_name, spare, name, kind).await;
        let actual = match self {
            Self::Any => return Ok(true),
            _ => match compare(self.to_declare()).await? {
                Comparison::Same => return Ok(true),
                Comparison::NotAllowed => return Ok(false),
                Comparison::Different(actual) => actual,
            },
        };
        if let Self::Exactly(wanted) = self {
            let actual =
                actual.map_or("another type".to_owned(), |kind| format!("the type {kind}"));
            return Err(unfit(format!(
                "the exchange {name:?} has {actual}, and exchange_type is {wanted}"
            ))
            .with_fix("correct exchange_type, or use an exchange of that type"));
        }
        for kind in IGNORING_KEYS {
            let is_actual = match &actual {
                Some(actual) => actual == kind,
                None => matches!(compare(kind).await?, Comparison::Same),
            };
            if is_actual {
                return Err(unfit(format!(
                    "the exchange {name:?} has the type {kind}, which ignores the feed's routing keys"
                ))
                .with_fix(format!(
                    "use a topic exchange, or set exchange_type = \"{kind}\" if its queues are \
                     meant to get messages whatever their keys"
                )));
            }
        }
        Ok(true)
    }
}

async fn compare(
    connector: &Connector,
    connection_name: &str,
    spare: Option<&Link>,
    name: &str,
    kind: &str,
) -> Result<Comparison, Fault> {
    let exchange = target::durable(name, kind);
    let answer = match spare.filter(|link| link.liveness().failure().is_none()) {
        Some(link) => link.declare_exchange(exchange).await,
        None => {
            let link = connector.open(connection_name).await.map_err(fault::transient)?;
            let answer = link.declare_exchange(exchange).await;
            if answer.is_ok() {
                link.close().await;
            }
            answer
        }
    };
    let Err(error) = answer else { return Ok(Comparison::Same) };
    Ok(match error.kind() {
        ErrorKind::Refused(403) => Comparison::NotAllowed,
        ErrorKind::Refused(406) if error.message().contains("- inequivalent arg 'type'") => {
            Comparison::Different(current_value(&error))
        }
        // The broker compares the type first, and has gone on to something else.
        ErrorKind::Refused(406) if error.message().contains("- inequivalent arg") => {
            Comparison::Same
        }
        _ => return Err(fault::of_declare(error)),
    })
}

fn current_value(error: &Error) -> Option<String> {
    let (_, value) = error.message().rsplit_once("but current is '")?;
    Some(value.strip_suffix('\'')?.trim_matches('\'').to_owned())
}

fn unfit(cause: String) -> Fault {
    Fault::fatal(cause).with_summary("its exchange is of an unfit type")
}
