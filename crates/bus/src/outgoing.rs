//! A message between the publishing call and the serializer.

use std::sync::Arc;

use serde::Deserialize;

use crate::{BoxError, Properties};

/// A message on its way out, as an [`Envelope`](crate::Envelope) and middleware see it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outgoing {
    /// The payload, and after the envelope the whole body.
    pub json: String,
    /// The AMQP properties.
    pub properties: Properties,
    /// The message's type, unless the call has set another key.
    pub routing_key: String,
    /// Whether matching no queue is an error.
    pub mandatory: bool,
    /// A durable fanout exchange that takes the message in place of the route's exchange.
    pub(crate) fanout: Option<String>,
    sender: Arc<Sender>,
}

impl Outgoing {
    /// Reads [`Self::json`].
    pub fn data<'a, T: Deserialize<'a>>(&'a self) -> Result<T, BoxError> {
        Ok(serde_json::from_str(&self.json)?)
    }

    /// The sender's domain.
    pub fn domain(&self) -> &str {
        &self.sender.domain
    }

    /// The sender's app.
    pub fn app(&self) -> &str {
        &self.sender.app
    }

    pub(crate) fn new(sender: Arc<Sender>, json: String) -> Self {
        let (properties, routing_key) = Default::default();
        Self { json, properties, routing_key, mandatory: true, fanout: None, sender }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Sender {
    pub(crate) domain: String,
    pub(crate) app: String,
}

impl Sender {
    pub(crate) fn offline() -> Arc<Self> {
        Arc::new(Self { domain: "test".to_owned(), app: "test".to_owned() })
    }
}
