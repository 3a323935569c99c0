//! Chooses a feed's encoder.

use dispatcher_core::{Encoder, HeaderValue};
use dispatcher_runtime::encode::{Changes, Commits, Events, Outbox};

use crate::feed::Feed;
use crate::keys::{Content, FeedKeys};

impl Feed {
    /// `flag` names a header that is `true` on every message.
    pub(crate) fn new_encoder(&self, flag: Option<&'static str>) -> Box<dyn Encoder> {
        let FeedKeys { database, collection, envelope, json, .. } = &self.keys;
        let (key, message_type) = (self.keys.routing_key.clone(), self.keys.message_type.clone());
        let tenant = self.keys.tenant.clone().unwrap_or_default();
        let headers = flag.into_iter().fold(self.headers.clone(), |headers, name| {
            headers.value(name, HeaderValue::Bool(true))
        });
        if let Some(fields) = &self.outbox {
            let outbox = Outbox::new(database, collection).fields(fields.clone());
            let outbox =
                key.into_iter().fold(outbox.tenant(tenant).headers(headers), Outbox::routing_key);
            let outbox = message_type.into_iter().fold(outbox, Outbox::message_type);
            let outbox = json.iter().copied().fold(outbox, Outbox::json);
            return Box::new(envelope.iter().copied().fold(outbox, Outbox::envelope));
        }
        if self.keys.publish == Content::Changes {
            let changes = Changes::new().tenant(tenant).headers(headers);
            let changes = key.into_iter().fold(changes, Changes::routing_key);
            return Box::new(
                self.settings.max_message_size.into_iter().fold(changes, Changes::max_message_size),
            );
        }
        let commits = Commits::new(database, collection).tenant(tenant).headers(headers);
        let commits =
            key.into_iter().fold(commits.json(json.unwrap_or_default()), Commits::routing_key);
        if self.keys.publish == Content::Commits {
            return Box::new(commits);
        }
        let events = Events::new(commits, envelope.unwrap_or_default());
        Box::new(message_type.into_iter().fold(events, Events::message_type))
    }
}
