//! MassTransit's JSON envelope.

use std::{collections::HashMap, time::SystemTime};

use dispatcher_core::envelope::masstransit::{CONTENT_TYPE, Head, exchange, guid, type_name, urn};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

use super::{Contents, Envelope, object};
use crate::{BoxError, Exchange, Outgoing, Properties, Route, Topology, redact};

/// MassTransit's JSON envelope. A type is `Namespace:Type`, with or without `urn:message:`.
///
/// A message goes to its type's exchange, which is declared as a fanout if it is missing. An id
/// that is not a GUID becomes its UUIDv5.
#[derive(Clone, Copy, Debug, Default)]
pub struct MassTransit;

impl MassTransit {
    /// The exchange of a type, to bind a subscriber to.
    pub fn route(message_type: &str) -> Route {
        let name = exchange(message_type);
        Route::of(Topology::new().exchange(Exchange::of_message_type(&name)).publish_to(name))
    }
}

impl Envelope for MassTransit {
    fn wrap(&self, message: &mut Outgoing) -> Result<(), BoxError> {
        let properties = &mut message.properties;
        let name = properties.message_type.as_deref().map(type_name).unwrap_or_default();
        if name.is_empty() {
            return Err("MassTransit needs a type, such as `Shop.Contracts:OrderPlaced`".into());
        }
        let payload = if message.json == "null" { "{}" } else { &message.json };
        if !payload.starts_with('{') {
            return Err("MassTransit needs a JSON object as the message".into());
        }
        let message_type = urn(name);
        let headers = properties.headers.iter().map(|(name, value)| (&**name, value.clone()));
        let head = Head {
            message_id: guid(properties.message_id.as_deref().unwrap_or_default()),
            correlation_id: properties.correlation_id.as_deref().map(guid),
            message_types: &[&message_type],
            sent_time: Some(properties.timestamp.unwrap_or_else(SystemTime::now).into()),
            headers: &headers.collect::<Vec<_>>(),
        };
        message.json = String::from_utf8(head.wrap(payload.as_bytes()))?;
        message.fanout = Some(exchange(name));
        (properties.message_id, properties.correlation_id) =
            (Some(head.message_id.to_string()), head.correlation_id.map(|id| id.to_string()));
        properties.message_type = Some(message_type);
        properties.content_type = Some(CONTENT_TYPE.to_owned());
        Ok(())
    }

    fn open<'a>(
        &self,
        json: &'a str,
        properties: &mut Properties,
    ) -> Result<Contents<'a>, BoxError> {
        let members = Members(object("a MassTransit envelope", json)?);
        let data: &RawValue = members.required("message")?;
        let types: Vec<String> = members.required("messageType")?;
        for (name, property) in [
            ("messageId", &mut properties.message_id),
            ("correlationId", &mut properties.correlation_id),
        ] {
            *property = members.get(name)?.filter(|id: &String| !id.is_empty()).or(property.take());
        }
        properties
            .headers
            .extend(members.get::<Map<String, Value>>("headers")?.unwrap_or_default());
        Ok(Contents::new(data.get(), types))
    }

    fn is_named(&self, message_type: &str, name: &str) -> bool {
        type_name(message_type) == type_name(name)
    }
}

struct Members<'a>(HashMap<String, &'a RawValue>);

impl<'a> Members<'a> {
    fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, BoxError> {
        let found = self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        redact::from_json(found.map_or("null", |(_, &value)| value.get()).as_bytes())
            .map_err(|cause| format!("not a MassTransit envelope: `{name}`: {cause}").into())
    }

    fn required<T: Deserialize<'a>>(&self, name: &str) -> Result<T, BoxError> {
        self.get(name)?.ok_or_else(|| format!("not a MassTransit envelope: no `{name}`").into())
    }
}
