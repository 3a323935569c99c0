//! What a receipt keeps of its message, to tell a repeat from another message with the same id.

use bson::Document;
use sha2::{Digest, Sha256};

use crate::{Error, ErrorKind};

/// A 64-bit hash for each part of a message that is known.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fingerprint(pub(crate) Document);

impl Fingerprint {
    pub(crate) fn add(&mut self, part: &str, value: impl AsRef<[u8]>) {
        let hash: [u8; 32] = Sha256::digest(value).into();
        let [a, b, c, d, e, f, g, h, ..] = hash;
        self.0.insert(part, i64::from_be_bytes([a, b, c, d, e, f, g, h]));
    }

    /// Fails if a part that both have differs.
    pub(crate) fn check(&self, stored: &Document) -> Result<(), Error> {
        let differs = |(part, hash): &(&String, _)| stored.get(part).is_some_and(|it| it != *hash);
        let parts: Vec<_> = self.0.iter().filter(differs).map(|(part, _)| part.as_str()).collect();
        if parts.is_empty() {
            return Ok(());
        }
        let parts = parts.join(", ");
        let text =
            format!("a different message with this id has been applied; they differ in: {parts}");
        let fix = "give each message an id of its own, or tell them apart with `Once::id_by`";
        Err(Error::new(ErrorKind::IdReused, text).with_fix(fix))
    }
}

#[cfg(feature = "bus")]
mod of_message {
    use dispatcher_bus::Message;
    use serde_json::{Value, value::RawValue};

    use super::Fingerprint;

    /// An event store sets these on a commit after it has been written.
    const MUTABLE_FIELDS: [&str; 2] = ["isDispatched", "token"];

    impl Fingerprint {
        pub(crate) fn of(message: &Message) -> Self {
            let mut fingerprint = Self::default();
            fingerprint.add("content", content(message));
            fingerprint.add("type", message.types().join("\n"));
            // A replay can go to another exchange, or straight to a queue.
            let is_replay = message.exchange().is_empty() || message.header("replayed").is_some();
            if !is_replay {
                fingerprint.add("exchange", message.exchange());
                fingerprint.add("sender", message.claimed_sender().unwrap_or_default());
            }
            if let Some(app) = &message.properties().app_id {
                fingerprint.add("app", app);
            }
            // dispatcherd's headers name a source that the body does not. A change names its own,
            // and the copies of one `resync` differ in their header.
            let source: &[&str] = match (message.header("op"), message.header("commitId")) {
                (Some(_), _) => &[],
                (None, Some(_)) => &["collection", "tenant", "streamId"],
                (None, None) => &["collection"],
            };
            for &header in source {
                if let Some(value) = message.header(header) {
                    fingerprint.add(header, value.to_string());
                }
            }
            fingerprint
        }
    }

    /// The payload in one spelling, whatever the order of its fields. It leaves out the envelope,
    /// which has the send time.
    fn content(message: &Message) -> Vec<u8> {
        let Ok(mut data) = message.original_data::<Value>() else {
            // It is nested too deep to be parsed.
            let text = message.original_data::<&RawValue>().map(RawValue::get);
            return text.map_or(message.body(), str::as_bytes).to_vec();
        };
        match &mut data {
            // The `Raw` serializer gives no JSON.
            Value::Null if message.envelope::<()>().is_ok() => return message.body().to_vec(),
            Value::Object(commit)
                if commit.contains_key("streamId") && commit.contains_key("events") =>
            {
                commit.retain(|field, _| !MUTABLE_FIELDS.contains(&field.as_str()));
            }
            _ => {}
        }
        data.sort_all_objects();
        data.to_string().into_bytes()
    }
}
