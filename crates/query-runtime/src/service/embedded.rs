//! The encoder and the publisher of an embedded feed. They hand its events to the engine, so that no
//! id or value leaves the process.

use std::sync::Arc;

use bson::{Bson, RawDocument};
use dispatcher_core::{Fault, Message, Outcome, Publisher, Record, RecordRef, Tag};
use dispatcher_query::Change;
use dispatcher_runtime::encode::Encoder;
use tokio::task::yield_now;

use super::engine::SharedEngine;
use super::handle::Handle;

/// Makes each event the body of a message, as BSON.
#[derive(Default)]
pub(super) struct EventEncoder {
    events: u64,
}

impl Encoder for EventEncoder {
    fn encode(&mut self, event: &RawDocument) -> Record {
        self.events += 1;
        let id = self.events.to_string();
        let message = Message::new(&id, event.as_bytes().to_vec());
        // Their order does not matter, so each has an ordering key of its own.
        Record::new(RecordRef::new(&id, &id, Bson::Null), Ok(vec![message]))
    }
}

pub(super) struct EnginePublisher {
    pub(super) database: String,
    pub(super) engine: Arc<SharedEngine>,
    pub(super) handle: Handle,
    pub(super) confirmed: Vec<(Tag, Outcome)>,
}

impl Publisher for EnginePublisher {
    async fn connect(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        let event = RawDocument::from_bytes(&message.body)
            .map_err(|error| Fault::fatal(format!("cannot read a change event: {error}")))?;
        for change in Change::of_event(&self.database, event) {
            self.handle.state().status.changes += 1;
            self.engine.update(|engine, now| engine.changed(&change, now));
        }
        self.confirmed.push((tag, Outcome::Confirmed));
        // A change can affect thousands of queries, and a burst must not hold up the renewal of the lease.
        yield_now().await;
        Ok(())
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        if self.confirmed.is_empty() {
            // The feed cancels this call before it publishes again.
            std::future::pending::<()>().await;
        }
        Ok(std::mem::take(&mut self.confirmed))
    }
}
