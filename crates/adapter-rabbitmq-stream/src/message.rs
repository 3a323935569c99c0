//! A message in AMQP 1.0, which is what a stream stores. The broker converts it for a consumer of
//! AMQP 0-9-1.

use std::time::SystemTime;

use bytes::{BufMut, BytesMut};
use chrono::{DateTime, Utc};
use dispatcher_core::{Fault, HeaderValue, Message, Numbered, Stamp};
use rabbitmq_stream_protocol::codec::Encoder;
use rabbitmq_stream_protocol::message::{Message as Amqp, SimpleValue};

/// Holds `NAME:ID:COUNT:DIGEST`, with the numbers in hexadecimal.
const SEQUENCE: &str = "x-opt-dispatcher-sequence";
/// A header section that marks the message as durable. The builder cannot make one.
const DURABLE: &[u8] = b"\x00\x53\x70\xc0\x02\x01\x41";
/// A consumer of AMQP 0-9-1 gets all but the body in one frame, of 128 KiB by default.
const MAX_PROPERTY_BYTES: usize = 120 << 10;
const DIGITS: usize = 16;

pub(crate) struct Encoded(Amqp);

impl Encoded {
    /// `sequence` is the producer's name and the message's number, if the stream deduplicates.
    pub(crate) fn new(
        message: &Message,
        correlation_id: Option<&str>,
        sequence: Option<(&str, Numbered)>,
    ) -> Result<Self, Fault> {
        if message.exchange.is_some() {
            return Err(Fault::poison("it goes to an exchange of its own, and a stream has none")
                .with_fix("use another envelope than MassTransit's"));
        }
        let mut properties = Amqp::builder()
            .body(&*message.body)
            .properties()
            .message_id(message.id.clone())
            .content_type(&*message.content_type)
            .creation_time(DateTime::<Utc>::from(SystemTime::now()));
        if let Some(id) = correlation_id {
            properties = properties.correlation_id(id.to_owned());
        }
        let annotations = properties.message_builder().message_annotations();
        let mut annotations = annotations.insert("x-routing-key", &*message.routing_key);
        if let Some(message_type) = &message.message_type {
            annotations = annotations.insert("x-basic-type", &**message_type);
        }
        if let Some((name, Numbered { id, stamp: Stamp { count, digest } })) = sequence {
            let text = format!("{name}:{id:x}:{count:0DIGITS$x}:{digest:0DIGITS$x}");
            annotations = annotations.insert(SEQUENCE, text);
        }
        let headers = annotations.message_builder().application_properties();
        let headers = (message.headers.iter())
            .fold(headers, |headers, (name, value)| headers.insert(&**name, simple(value)));
        let encoded = Self(headers.message_builder().build());
        match encoded.len() - message.body.len() {
            ..=MAX_PROPERTY_BYTES => Ok(encoded),
            bytes => Err(Fault::poison(format!(
                "its headers take {bytes} bytes, and the limit is {MAX_PROPERTY_BYTES}"
            ))
            .with_fix("send fewer or shorter headers")),
        }
    }

    pub(crate) fn len(&self) -> usize {
        DURABLE.len() + self.0.encoded_size() as usize
    }

    pub(crate) fn write(&self, to: &mut BytesMut) -> Result<(), Fault> {
        to.put_slice(DURABLE);
        let written = self.0.encode(&mut to.writer());
        written.map_err(|cause| Fault::fatal(format!("cannot encode a message: {cause:?}")))
    }
}

fn simple(value: &HeaderValue) -> SimpleValue {
    match value {
        HeaderValue::Text(text) => text.as_str().into(),
        HeaderValue::Integer(number) => SimpleValue::Long(*number),
        HeaderValue::Float(number) if number.is_finite() => SimpleValue::Double((*number).into()),
        HeaderValue::Bool(flag) => SimpleValue::Boolean(*flag),
        // Erlang has no NaN or infinity, and JSON makes them null too.
        _ => SimpleValue::Null,
    }
}

/// The stamp in `stored`, if that has the message which `name` sent under `id`. A name is random
/// and an id has one stamp for ever, so the text is searched for without decoding the messages of
/// other programs.
pub(crate) fn find_stamp(stored: &[u8], name: &str, id: u64) -> Option<Stamp> {
    let prefix = format!("{name}:{id:x}:");
    let start = memchr::memmem::find(stored, prefix.as_bytes())? + prefix.len();
    let (count, digest) =
        str::from_utf8(stored.get(start..=start + 2 * DIGITS)?).ok()?.split_once(':')?;
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    Some(Stamp { count: number(count)?, digest: number(digest)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_found_only_under_its_own_name_and_id() {
        let stamp = Stamp { count: 7, digest: u64::MAX >> 1 };
        let sequence = Some(("feed", Numbered { id: 0x1234, stamp }));
        let encoded = Encoded::new(&Message::new("m", "{}"), None, sequence).unwrap();
        let mut stored = BytesMut::new();
        encoded.write(&mut stored).unwrap();

        assert_eq!(stored.len(), encoded.len());
        assert_eq!(find_stamp(&stored, "feed", 0x1234), Some(stamp));
        assert_eq!(find_stamp(&stored, "feed", 0x123), None);
        assert_eq!(find_stamp(&stored, "other", 0x1234), None);
    }
}
