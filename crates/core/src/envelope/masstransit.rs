//! MassTransit's JSON envelope, and its names for types and exchanges.

use bson::DateTime;
use uuid::Uuid;

use super::members::{close_with, member, time_member};
use crate::json::output::Output;

/// The content type that selects MassTransit's JSON deserializer.
pub const CONTENT_TYPE: &str = "application/vnd.masstransit+json";

const URN_PREFIX: &str = "urn:message:";

/// All of the envelope but the message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head<'a> {
    /// See [`guid`].
    pub message_id: Uuid,
    /// See [`guid`].
    pub correlation_id: Option<Uuid>,
    /// The [`urn`] of each type that a consumer may take the message for.
    pub message_types: &'a [&'a str],
    /// Left out when its year is not from 1 to 9999.
    pub sent_time: Option<DateTime>,
    /// The application's own headers.
    pub headers: &'a [(&'a str, serde_json::Value)],
}

impl Head<'_> {
    /// The whole body. `message` must be JSON, and MassTransit reads only an object.
    pub fn wrap(&self, message: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(message.len() + 384);
        out.raw(r#"{"messageId":"#);
        out.uuid(self.message_id);
        if let Some(id) = self.correlation_id {
            member(&mut out, "correlationId").uuid(id);
        }
        member(&mut out, "messageType").push(b'[');
        for (index, urn) in self.message_types.iter().enumerate() {
            out.raw(if index == 0 { "" } else { "," });
            out.string(urn);
        }
        out.push(b']');
        time_member(&mut out, "sentTime", self.sent_time);
        member(&mut out, "headers").push(b'{');
        for (index, (name, value)) in self.headers.iter().enumerate() {
            out.wrapped(if index == 0 { "" } else { "," }, |out| out.string(name), ":");
            out.raw(&value.to_string());
        }
        out.push(b'}');
        close_with(out, "message", message)
    }
}

/// MassTransit's ids are GUIDs. Any other id becomes its UUIDv5 in the URL namespace, so the same
/// id always gives the same GUID.
pub fn guid(id: &str) -> Uuid {
    Uuid::try_parse(id).unwrap_or_else(|_| Uuid::new_v5(&Uuid::NAMESPACE_URL, id.as_bytes()))
}

/// `urn:message:Namespace:Type`, from that or from `Namespace:Type`.
pub fn urn(message_type: &str) -> String {
    [URN_PREFIX, type_name(message_type)].concat()
}

/// `Namespace:Type`, from that or from its URN.
pub fn type_name(message_type: &str) -> &str {
    message_type.strip_prefix(URN_PREFIX).unwrap_or(message_type)
}

/// The exchange that MassTransit binds a type's consumers to. It spells nested and generic types
/// differently from the URN, and leaves out an argument's namespace if that is its generic type's.
pub fn exchange(message_type: &str) -> String {
    let (mut rest, mut name) = (type_name(message_type), String::new());
    // The namespaces of the generic types whose arguments are being read, and of the latest type.
    let (mut outer, mut namespace) = (Vec::new(), None);
    let mut starts_type = true;
    while !rest.is_empty() {
        if std::mem::take(&mut starts_type) {
            let end = rest.find([':', '[', ']']).filter(|&end| rest[end..].starts_with(':'));
            namespace = end.map(|end| &rest[..=end]);
            if outer.last() != Some(&namespace) {
                name.extend(namespace);
            }
            rest = &rest[namespace.map_or(0, str::len)..];
            continue;
        }
        let (read, written) = match rest.as_bytes() {
            [b'[', b'[', ..] => {
                outer.push(namespace);
                starts_type = true;
                (2, "--")
            }
            [b']', b',', b'[', ..] => {
                starts_type = true;
                (3, "::")
            }
            [b']', b']', ..] => {
                namespace = outer.pop().flatten();
                (2, "--")
            }
            // An array, whose bracket must not be read as the end of an argument.
            [b'[', b']', ..] => (2, "[]"),
            [b'+', ..] => (1, "-"),
            _ => (rest.ceil_char_boundary(1), &rest[..rest.ceil_char_boundary(1)]),
        };
        name.push_str(written);
        rest = &rest[read..];
    }
    name
}
