//! What surrounds a payload, and where its type is found.

mod cloudevents;
mod masstransit;
mod tapeworm;

use std::{borrow::Cow, time::SystemTime};

pub use cloudevents::CloudEvents;
use dispatcher_core::envelope::MAGICBUS_CONTENT_TYPE;
pub use masstransit::MassTransit;
pub use tapeworm::Tapeworm;
use uuid::Uuid;

use crate::{BoxError, Error, Outgoing, Properties, Serializer, redact};

/// A framework's way to carry a payload and name its type. The default is [`Magicbus`].
pub trait Envelope: Send + Sync + 'static {
    /// Turns the payload in `message.json` into the whole body, and sets the content type.
    fn wrap(&self, message: &mut Outgoing) -> Result<(), BoxError>;

    /// Finds the payload in a body, and may copy ids and headers from it to `properties`. After an
    /// error the message goes to the failure queue.
    fn open<'a>(
        &self,
        json: &'a str,
        properties: &mut Properties,
    ) -> Result<Contents<'a>, BoxError>;

    /// The events in a payload that holds several. A subscriber handles them in order, and passes
    /// over those whose type has no handler. An event with no type fails the message, unless a
    /// handler takes any type.
    fn events<'a>(&self, data: &'a str) -> Result<Option<Vec<Contents<'a>>>, BoxError> {
        let _ = data;
        Ok(None)
    }

    /// Whether a handler registered for `name` takes a message of this type.
    fn is_named(&self, message_type: &str, name: &str) -> bool {
        message_type == name
    }

    /// Whether `open` gives ordering keys.
    fn is_ordered(&self) -> bool {
        false
    }
}

/// What an [`Envelope`] holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contents<'a> {
    /// The payload, as JSON.
    pub data: Cow<'a, str>,
    /// The types that handlers are matched against.
    pub types: Vec<String>,
    /// The default ordering key; see [`Envelope::is_ordered`].
    pub ordering_key: Option<String>,
}

impl<'a> Contents<'a> {
    /// A payload with its types, and no ordering key.
    pub fn new(data: impl Into<Cow<'a, str>>, types: impl IntoIterator<Item = String>) -> Self {
        Self { data: data.into(), types: types.into_iter().collect(), ordering_key: None }
    }
}

/// magicbus's envelope: the body is the payload, and the `type` property is its type.
#[derive(Clone, Copy, Debug, Default)]
pub struct Magicbus;

impl Envelope for Magicbus {
    fn wrap(&self, message: &mut Outgoing) -> Result<(), BoxError> {
        message.properties.content_type = Some(MAGICBUS_CONTENT_TYPE.to_owned());
        Ok(())
    }

    fn open<'a>(
        &self,
        json: &'a str,
        properties: &mut Properties,
    ) -> Result<Contents<'a>, BoxError> {
        Ok(Contents::new(json, properties.message_type.clone()))
    }
}

impl Outgoing {
    /// Fills in what the caller has left out, and applies the envelope.
    pub(crate) fn apply_envelope(
        &mut self,
        envelope: &dyn Envelope,
        serializer: &dyn Serializer,
    ) -> Result<(), Error> {
        let properties = &mut self.properties;
        properties.message_type.take_if(|name| name.is_empty());
        properties.message_id.take_if(|id| id.is_empty());
        properties.message_id.get_or_insert_with(|| Uuid::now_v7().to_string());
        properties.timestamp.get_or_insert_with(SystemTime::now);
        envelope.wrap(self).map_err(Error::invalid)?;
        if serializer.suffix() != "json"
            && let Some(content_type) = &mut self.properties.content_type
            && let Some(stem) = content_type.strip_suffix("json")
        {
            *content_type = [stem, serializer.suffix()].concat();
        }
        Ok(())
    }
}

/// serde would also read a struct from an array, by position.
fn object<'a, T: serde::Deserialize<'a>>(what: &str, json: &'a str) -> Result<T, BoxError> {
    if !json.trim_start().starts_with('{') {
        return Err(format!("not {what}: it is not a JSON object").into());
    }
    redact::from_json(json.as_bytes()).map_err(|cause| format!("not {what}: {cause}").into())
}
