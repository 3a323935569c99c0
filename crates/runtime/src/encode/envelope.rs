//! Puts an event into one of the three envelopes.

use bson::DateTime;
use dispatcher_core::envelope::{MAGICBUS_CONTENT_TYPE, cloudevents, masstransit};
use dispatcher_core::{CorrelationId, Fault, Message};
use serde::de::IgnoredAny;

/// What surrounds an event in its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Envelope {
    /// The event alone, with its type in the message's `type` property.
    #[default]
    Magicbus,
    /// MassTransit's JSON envelope, sent to the fanout exchange of the message's type.
    MassTransit,
    /// CloudEvents 1.0, in the structured JSON format.
    CloudEvents,
}

/// What a message's body holds before it gets an envelope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Payload {
    Json,
    Text,
    Bytes,
}

/// What an envelope says about an event, besides what its message has.
pub(super) struct Attributes<'a> {
    pub(super) payload: Payload,
    pub(super) source: &'a str,
    pub(super) subject: &'a str,
    pub(super) time: Option<DateTime>,
}

impl Envelope {
    /// The JSON Pointer at which the body has the event.
    pub(super) fn root(self) -> &'static str {
        match self {
            Self::Magicbus => "",
            Self::MassTransit => "/message",
            Self::CloudEvents => "/data",
        }
    }

    /// MassTransit's messages go to the exchanges of their types.
    pub(super) fn uses_routing_keys(self) -> bool {
        self != Self::MassTransit
    }

    /// Wraps a message whose body is the event alone.
    pub(super) fn wrap(self, message: &mut Message, about: &Attributes<'_>) -> Result<(), Fault> {
        match self {
            Self::Magicbus if about.payload != Payload::Json => {}
            Self::Magicbus => message.content_type = MAGICBUS_CONTENT_TYPE.into(),
            Self::MassTransit => wrap_masstransit(message, about)?,
            Self::CloudEvents => wrap_cloudevent(message, about)?,
        }
        Ok(())
    }
}

pub(super) fn is_valid_json(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

/// Whether the subtype is `json` or ends in `+json`.
fn is_json_media_type(content_type: &str) -> bool {
    let without_parameters = content_type.split(';').next().unwrap_or_default();
    let suffix = without_parameters.rsplit(['/', '+']).next().unwrap_or_default();
    suffix.trim().eq_ignore_ascii_case("json")
}

fn wrap_cloudevent(message: &mut Message, about: &Attributes<'_>) -> Result<(), Fault> {
    let head = cloudevents::Head {
        id: &message.id,
        source: about.source,
        event_type: message.message_type.as_deref().ok_or_else(|| untyped("CloudEvents"))?,
        subject: about.subject,
        time: about.time,
    };
    let (content_type, data) = (&message.content_type, &message.body);
    // A reader takes `data` for JSON under a JSON media type, and otherwise for a string.
    let is_json = is_json_media_type(content_type);
    let body = match about.payload {
        Payload::Json if is_json => head.wrap_as(content_type, data),
        Payload::Text if is_json && is_valid_json(data) => head.wrap_as(content_type, data),
        Payload::Bytes => head.wrap_bytes(content_type, data),
        Payload::Json | Payload::Text => match str::from_utf8(data) {
            Ok(text) => head.wrap_as(content_type, serde_json::json!(text).to_string().as_bytes()),
            Err(_) => head.wrap_bytes(content_type, data),
        },
    };
    message.body = body.into();
    message.content_type = cloudevents::CONTENT_TYPE.into();
    Ok(())
}

fn wrap_masstransit(message: &mut Message, about: &Attributes<'_>) -> Result<(), Fault> {
    let name = message.message_type.as_deref().unwrap_or_default();
    let exchange = masstransit::exchange(name);
    if exchange.is_empty() || exchange.ends_with(':') {
        return Err(untyped("MassTransit"));
    }
    // The broker would refuse the first kind, and silently declare another name for the second.
    if exchange.starts_with("amq.") || exchange.contains(['\r', '\n']) {
        return Err(Fault::poison("the message type starts with `amq.` or holds a line break, so it cannot name an exchange")
            .with_fix("change the message_type template"));
    }
    if about.payload != Payload::Json || !message.body.trim_ascii_start().starts_with(b"{") {
        return Err(Fault::poison("it is not a document, and MassTransit reads only objects")
            .with_fix("use another envelope"));
    }
    let urn = masstransit::urn(name);
    let headers: Vec<_> =
        message.headers.iter().map(|(name, value)| (&**name, serde_json::json!(value))).collect();
    let head = masstransit::Head {
        message_id: masstransit::guid(&message.id),
        correlation_id: match &message.correlation_id {
            CorrelationId::Text(id) => Some(masstransit::guid(id)),
            _ => None,
        },
        message_types: &[&urn],
        sent_time: about.time,
        headers: &headers,
    };
    message.body = head.wrap(&message.body).into();
    message.id = head.message_id.to_string();
    if let Some(id) = head.correlation_id {
        message.correlation_id = CorrelationId::Text(id.to_string());
    }
    message.content_type = masstransit::CONTENT_TYPE.into();
    message.message_type = Some(urn);
    message.exchange = Some(exchange);
    Ok(())
}

fn untyped(envelope: &str) -> Fault {
    Fault::poison(format!("it has no type, and {envelope} needs one"))
        .with_fix("set a message_type that does not depend on {eventType}")
}
