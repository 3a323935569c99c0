//! Finds a feed's stored documents by id, and the messages that they get, without a broker.

use dispatcher_core::{Fault, Message, Record};
use dispatcher_mongo_history::IdLookup;

use crate::adapters::PublisherName;
use crate::feed::Feed;

impl Feed {
    pub(crate) fn lookup(&self) -> IdLookup {
        let (link, database, collection) =
            (&self.mongo, &self.keys.database, &self.keys.collection);
        match &self.outbox {
            Some(fields) => IdLookup::outbox(link, database, collection, fields),
            None => IdLookup::new(link, database, collection),
        }
    }

    /// The record's messages, each with its exchange filled in, or why the feed would not publish
    /// them. The broker's own limit on size is not known here.
    pub(crate) fn messages_of(&self, record: Record) -> Result<Vec<Message>, Fault> {
        let mut messages = record.messages?;
        let largest = messages.iter().map(|message| message.body.len()).max().unwrap_or(0);
        if let Some(limit) = self.settings.max_message_size.filter(|limit| largest > *limit) {
            let cause = format!("its message is {largest} bytes, and the limit is {limit}");
            return Err(Fault::poison(cause)
                .with_fix("raise max_message_size, on the broker and in the feed"));
        }
        if self.keys.publisher == PublisherName::Amqp {
            for message in &mut messages {
                message.exchange.get_or_insert_with(|| self.publisher.destination().to_owned());
            }
        }
        Ok(messages)
    }
}
