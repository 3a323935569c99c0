//! Asks RabbitMQ what the user may do, without doing it.
//!
//! AMQP has no such question. Each request here has a flaw that RabbitMQ looks for only after it has
//! checked the permission, so the reason of the refusal is the answer. Each ends its connection.

use amqprs::{
    BasicProperties, FieldValue,
    channel::{BasicPublishArguments, ExchangeDeclareArguments},
};

use crate::{Error, ErrorKind, Link, set_header, short};

/// Shows in the broker's log, in the line about each refusal.
const MARK: &str = "dispatcher-permission-check";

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
