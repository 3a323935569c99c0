//! Tests handlers with no broker.
//!
//! [`Subscriber::offline`](crate::Subscriber::offline) runs the real envelope, serializer,
//! middleware, matching and retry limit, with no waits. An
//! [offline publisher](crate::PublisherBuilder::offline) keeps what a handler publishes.
//!
//! ```
//! use dispatcher_bus::{Failure, Publisher, Subscriber, testing::Outcome};
//!
//! fn billing(publisher: Publisher) -> Subscriber {
//!     Subscriber::new().on("order.placed", async move |total: i64, _| {
//!         if total < 0 {
//!             return Err(Failure::permanent("negative total"));
//!         }
//!         Ok(publisher.publish("invoice.sent", &total).await?)
//!     })
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), dispatcher_bus::Error> {
//! let (publisher, sent) = Publisher::builder().offline();
//! let billing = billing(publisher).offline()?;
//!
//! assert_eq!(billing.deliver("order.placed", &30).await?, Outcome::Handled { attempts: 1 });
//! assert_eq!(sent.take()[0].json, "30");
//!
//! let refused = billing.deliver("order.placed", &-1).await?;
//! assert_eq!(refused, Outcome::Failed { attempts: 1, reason: "negative total".into() });
//! # Ok(())
//! # }
//! ```

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use serde::Serialize;

use crate::{
    Error, ErrorKind, EventKind, Outgoing, Properties,
    consume::pipeline::{Pipeline, Verdict},
    lock,
    message::Received,
    outgoing::Sender,
};

/// How many messages a [`Sent`] keeps.
const KEPT: usize = 100_000;

/// A subscriber or consumer that is fed by the test.
#[derive(Clone)]
pub struct Offline(pub(crate) Arc<Pipeline>);

/// What became of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It would be acked.
    Handled {
        /// How many attempts that took.
        attempts: u32,
    },
    /// It would go to the failure queue.
    Failed {
        /// How many attempts were made.
        attempts: u32,
        /// The last failure's text.
        reason: String,
    },
    /// It would go back to its queue.
    Requeued,
}

/// What an offline publisher has been given, up to 100,000 messages.
#[derive(Clone, Debug)]
pub struct Sent(pub(crate) Arc<Mutex<Vec<Outgoing>>>);

impl Offline {
    /// Delivers what a publisher with the same envelope and serializer would send.
    pub async fn deliver(
        &self,
        message_type: &str,
        data: &(impl Serialize + ?Sized),
    ) -> Result<Outcome, Error> {
        self.deliver_with(message_type, data, Properties::default()).await
    }

    /// As [`Self::deliver`], with an id, headers or other properties.
    pub async fn deliver_with(
        &self,
        message_type: &str,
        data: &(impl Serialize + ?Sized),
        properties: Properties,
    ) -> Result<Outcome, Error> {
        let (stages, json) = (&self.0.stages, serde_json::to_string(data).map_err(Error::invalid)?);
        let mut message = Outgoing::new(Sender::offline(), json);
        message.properties =
            Properties { message_type: Some(message_type.to_owned()), ..properties };
        message.apply_envelope(self.0.envelope(), &*stages.serializer)?;
        let body = stages.serializer.serialize(message.json).map_err(Error::invalid)?;
        Ok(self.deliver_raw(message.properties, body).await)
    }

    /// Delivers a message exactly as given.
    pub async fn deliver_raw(&self, properties: Properties, body: impl Into<Vec<u8>>) -> Outcome {
        let routing_key = properties.message_type.clone().unwrap_or_default();
        let received =
            Received { routing_key, properties, body: body.into(), ..Received::default() };
        let (mut message, mut undecodable) = self.0.decode(received, 1);
        loop {
            let verdict = match undecodable.take() {
                Some(failure) => Verdict::Fail(failure),
                None => self.0.attempt("", &message).await,
            };
            let attempts = message.attempt;
            match verdict {
                Verdict::Done => return Outcome::Handled { attempts },
                Verdict::Requeue => return Outcome::Requeued,
                Verdict::Retry(_, why) => self.0.report("", &message, EventKind::Retry, &why),
                Verdict::Fail(why) => {
                    self.0.report("", &message, why.kind, &why);
                    return Outcome::Failed { attempts, reason: why.to_string() };
                }
            }
            message.attempt += 1;
        }
    }
}

impl Sent {
    /// The messages since the last call, as they were after the envelope and the middleware.
    pub fn take(&self) -> Vec<Outgoing> {
        std::mem::take(&mut lock(&self.0))
    }

    /// Refuses the properties that a real publisher would.
    pub(crate) fn record(&self, message: Outgoing) -> Result<(), Error> {
        message.properties.write()?;
        let mut sent = lock(&self.0);
        if sent.len() == KEPT {
            return Err(Error::new(ErrorKind::Nacked, "the offline publisher is full")
                .with_fix("call `Sent::take`"));
        }
        sent.push(message);
        Ok(())
    }
}

impl fmt::Debug for Offline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offline").finish_non_exhaustive()
    }
}
