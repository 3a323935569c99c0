//! Asks RabbitMQ what the user may do, without doing it.
//!
//! AMQP has no such question. Each request here has a flaw that RabbitMQ looks for only after it has
//! checked the permission, so the reason of the refusal is the answer. Each ends its connection.
//! The exception is the question about reading, which removes a binding that does not exist.

use std::time::Duration;

use amqprs::{
    BasicProperties, FieldValue,
    channel::{BasicPublishArguments, ExchangeDeclareArguments, QueueUnbindArguments},
};
#[cfg(feature = "config")]
use dispatcher_config::{Finding, Verdict};

use crate::{Connector, Error, ErrorKind, Link, set_header, short};

/// Shows in the broker's log, in the line about each refusal.
const MARK: &str = "dispatcher-permission-check";
/// A broker under an alarm does not answer a publisher at all.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// The broker's answer about one permission.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Permission {
    /// The user has it.
    Granted,
    /// The real request would be refused like this.
    Denied(Error),
    /// It could not be tested, for this reason.
    Unknown(Error),
}

#[cfg(feature = "config")]
impl Permission {
    /// The answer as a finding of `check`. Its detail is `granted`, the broker's refusal, or why
    /// `permission` was not tested.
    pub fn finding(self, check: &'static str, permission: &str, granted: &str) -> Finding {
        match self {
            Self::Granted => Finding::new(Verdict::Ok, check, granted),
            Self::Denied(refusal) => Finding::of_fault(Verdict::Fail, check, &refusal.into()),
            Self::Unknown(why) => {
                let why = dispatcher_core::Fault::from(why);
                let why = why.with_context(format_args!("not tested: {permission}"));
                Finding::of_fault(Verdict::Skip, check, &why)
            }
        }
    }
}

impl Connector {
    /// Asks a question, such as [`Link::may_publish`], on a new connection that the broker shows as
    /// `name`. It waits 5 s for the answer.
    pub async fn ask<F: Future<Output = Permission>>(
        &self,
        name: &str,
        question: impl FnOnce(Link) -> F,
    ) -> Permission {
        let link = match self.open(name).await {
            Ok(link) => link,
            Err(error) => return Permission::Unknown(error),
        };
        tokio::time::timeout(ANSWER_TIME, question(link)).await.unwrap_or_else(|_| {
            Permission::Unknown(Error::blocked(format!(
                "the broker did not answer in {ANSWER_TIME:?}"
            )))
        })
    }
}

impl Link {
    /// Whether the user may declare the missing exchange `name`. It is not created.
    pub async fn may_declare(self, name: &str, kind: &str) -> Permission {
        let attempt = async {
            self.require_rabbitmq()?;
            let mut arguments = ExchangeDeclareArguments::new(name, kind);
            set_header(&mut arguments.arguments, "alternate-exchange", FieldValue::t(false))?;
            self.declare_exchange(arguments).await
        };
        judge(attempt.await, &["for arg 'alternate-exchange'"])
    }

    /// Whether the user may publish to `exchange`, which may be missing and must not be internal.
    pub async fn may_publish(self, exchange: &str) -> Permission {
        let properties = BasicProperties::default().with_expiration(MARK).finish();
        let attempt = self.publish_flawed(exchange, "", properties).await;
        match judge(attempt, &["invalid expiration", "NOT_FOUND - no exchange"]) {
            // Some versions look at the routing key first, and that too comes after the permission.
            Permission::Denied(error) if error.is_about_topic() => Permission::Granted,
            permission => permission,
        }
    }

    /// Whether topic permissions let the user publish with this key, given [`Self::may_publish`].
    pub async fn may_use_routing_key(self, exchange: &str, routing_key: &str) -> Permission {
        let properties = BasicProperties::default().with_user_id(MARK).finish();
        judge(self.publish_flawed(exchange, routing_key, properties).await, &["user_id property"])
    }

    /// Whether the user may write to `queue` and read from `exchange`, which a binding needs. Either
    /// may be missing. Topic permissions are not tested.
    pub async fn may_bind(self, queue: &str, exchange: &str) -> Permission {
        let attempt = async {
            self.require_rabbitmq()?;
            let action = format!("bind {queue:?} to {exchange:?}");
            let (queue, exchange) =
                (short("queue name", queue)?, short("exchange name", exchange)?);
            let arguments = QueueUnbindArguments::new(queue, exchange, MARK);
            self.call(action, async move |channel| channel.queue_unbind(arguments).await).await?;
            self.close().await;
            Ok(())
        };
        match judge(attempt.await, &["NOT_FOUND - no "]) {
            Permission::Denied(error) if error.is_about_topic() => Permission::Granted,
            permission => permission,
        }
    }

    /// The transaction is rolled back, which covers a user who may give any `user_id`. It is not
    /// enough by itself: RabbitMQ routes and traces a message before the commit, and some exchange
    /// types store a message when they route it.
    async fn publish_flawed(
        &self,
        exchange: &str,
        routing_key: &str,
        properties: BasicProperties,
    ) -> Result<(), Error> {
        self.require_rabbitmq()?;
        let (exchange, key) =
            (short("exchange name", exchange)?, short("routing key", routing_key)?);
        let arguments = BasicPublishArguments::new(exchange, key);
        self.call("publish", async move |channel| {
            channel.tx_select().await?;
            channel.basic_publish(properties, Vec::new(), arguments).await?;
            channel.tx_rollback().await
        })
        .await
    }

    /// Another broker might carry out a flawed request.
    fn require_rabbitmq(&self) -> Result<(), Error> {
        if self.server().contains("RabbitMQ") {
            return Ok(());
        }
        Err(Error::config(format!("the broker is {}, and not RabbitMQ", self.server())))
    }
}

fn judge(attempt: Result<(), Error>, signs_of_flaw: &[&str]) -> Permission {
    match attempt {
        Ok(()) => Permission::Granted,
        Err(error) if error.kind() == ErrorKind::Refused(403) => Permission::Denied(error),
        Err(error) if signs_of_flaw.iter().any(|sign| error.message().contains(sign)) => {
            Permission::Granted
        }
        Err(error) => Permission::Unknown(error),
    }
}
