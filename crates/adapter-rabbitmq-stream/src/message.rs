//! A message in AMQP 1.0, which is what a stream stores. The broker converts it for a consumer of
//! AMQP 0-9-1.
//!
//! The encoder of `rabbitmq-stream-protocol` cannot mark a message as durable, and miscounts the
//! size of a small `long`. The broker stores such a message, and no consumer can then read past it.

use std::fmt::Write;
use std::time::SystemTime;

use bytes::BufMut;
use dispatcher_amqp_link::CorrelationIds;
use dispatcher_core::{Fault, HeaderValue, Message, Numbered, Stamp};

/// Holds `NAME:ID:COUNT:DIGEST`, with the numbers in hexadecimal.
const SEQUENCE: &str = "x-opt-dispatcher-sequence";
const DIGITS: usize = 16;
/// A consumer of AMQP 0-9-1 gets all but the body in one frame, of 128 KiB by default.
const MAX_HEAD_BYTES: usize = 120 << 10;

const HEADER: u8 = 0x70;
const ANNOTATIONS: u8 = 0x72;
const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;

const NULL: u8 = 0x40;
const TRUE: u8 = 0x41;
const FALSE: u8 = 0x42;
const INT: u8 = 0x71;
const LONG: u8 = 0x81;
const DOUBLE: u8 = 0x82;
const TIMESTAMP: u8 = 0x83;
const BINARY: u8 = 0xb0;
const LIST: u8 = 0xd0;
const MAP: u8 = 0xd1;
/// The codes for a length of one byte and of four.
const STRING: [u8; 2] = [0xa1, 0xb1];
const SYMBOL: [u8; 2] = [0xa3, 0xb3];

#[derive(Default)]
pub(crate) struct Encoder {
    correlation_ids: CorrelationIds,
    head: Vec<u8>,
    sequence: String,
}

impl Encoder {
    /// All that goes before the message's body. `sequence` is the producer's name and the message's
    /// number, if the stream deduplicates.
    pub(crate) fn head(
        &mut self,
        message: &Message,
        sequence: Option<(&str, Numbered)>,
    ) -> Result<&[u8], Fault> {
        if message.exchange.is_some() {
            return Err(Fault::poison("it goes to an exchange of its own, and a stream has none")
                .with_fix("use another envelope than MassTransit's"));
        }
        self.sequence.clear();
        if let Some((name, Numbered { id, stamp: Stamp { count, digest } })) = sequence {
            let _ = write!(self.sequence, "{name}:{id:x}:{count:0DIGITS$x}:{digest:0DIGITS$x}");
        }
        let annotations = [
            ("x-routing-key", Some(&*message.routing_key)),
            ("x-basic-type", message.message_type.as_deref()),
            (SEQUENCE, sequence.map(|_| &*self.sequence)),
        ];
        let annotations = annotations.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();

        let to = &mut self.head;
        to.clear();
        // The header's first field is `durable`.
        section(to, HEADER, LIST, 1, |to| to.put_u8(TRUE));
        section(to, ANNOTATIONS, MAP, 2 * annotations.clone().count(), |to| {
            for (key, value) in annotations {
                text(to, SYMBOL, key);
                text(to, STRING, value);
            }
        });
        section(to, PROPERTIES, LIST, 10, |to| {
            text(to, STRING, &message.id);
            // User, address, subject and reply address.
            to.put_bytes(NULL, 4);
            match self.correlation_ids.of(message) {
                Some(id) => text(to, STRING, id),
                None => to.put_u8(NULL),
            }
            text(to, SYMBOL, &message.content_type);
            // Content encoding and expiry, and then the creation time.
            to.put_slice(&[NULL, NULL, TIMESTAMP]);
            to.put_u64(now.as_millis() as u64);
        });
        section(to, APPLICATION_PROPERTIES, MAP, 2 * message.headers.len(), |to| {
            for (name, value) in &message.headers {
                text(to, STRING, name);
                header_value(to, value);
            }
        });
        to.put_slice(&descriptor(DATA, BINARY));
        to.put_u32(message.body.len() as u32);
        match to.len() {
            ..=MAX_HEAD_BYTES => Ok(to),
            bytes => Err(Fault::poison(format!(
                "its headers take {bytes} bytes, and the limit is {MAX_HEAD_BYTES}"
            ))
            .with_fix("send fewer or shorter headers")),
        }
    }
}

fn descriptor(section: u8, kind: u8) -> [u8; 4] {
    [0x00, 0x53, section, kind]
}

/// A section that holds a list or a map of `count` values.
fn section(to: &mut Vec<u8>, code: u8, kind: u8, count: usize, write: impl FnOnce(&mut Vec<u8>)) {
    to.put_slice(&descriptor(code, kind));
    to.put_u32(0);
    let start = to.len();
    to.put_u32(count as u32);
    write(to);
    let size = ((to.len() - start) as u32).to_be_bytes();
    to[start - size.len()..start].copy_from_slice(&size);
}

fn text(to: &mut Vec<u8>, [short, long]: [u8; 2], text: &str) {
    match u8::try_from(text.len()) {
        Ok(length) => to.put_slice(&[short, length]),
        Err(_) => tagged(to, long, &(text.len() as u32).to_be_bytes()),
    }
    to.put_slice(text.as_bytes());
}

fn header_value(to: &mut Vec<u8>, value: &HeaderValue) {
    match value {
        HeaderValue::Text(value) => text(to, STRING, value),
        // RabbitMQ's Node client cannot read a long.
        HeaderValue::Integer(number) => match i32::try_from(*number) {
            Ok(small) => tagged(to, INT, &small.to_be_bytes()),
            Err(_) => tagged(to, LONG, &number.to_be_bytes()),
        },
        HeaderValue::Float(number) if number.is_finite() => {
            tagged(to, DOUBLE, &number.to_be_bytes())
        }
        HeaderValue::Bool(flag) => to.put_u8(if *flag { TRUE } else { FALSE }),
        // Erlang has no NaN or infinity, and JSON makes them null too.
        _ => to.put_u8(NULL),
    }
}

fn tagged(to: &mut Vec<u8>, code: u8, bytes: &[u8]) {
    to.put_u8(code);
    to.put_slice(bytes);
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
    use rabbitmq_stream_protocol::codec::Decoder;
    use rabbitmq_stream_protocol::message::{Message as Decoded, SimpleValue};

    use super::*;

    #[test]
    fn a_stamp_is_found_only_under_its_own_name_and_id() {
        let stamp = Stamp { count: 7, digest: u64::MAX >> 1 };
        let sequence = Some(("feed", Numbered { id: 0x1234, stamp }));
        let mut encoder = Encoder::default();
        let stored = encoder.head(&Message::new("m", "{}"), sequence).unwrap();

        assert_eq!(find_stamp(stored, "feed", 0x1234), Some(stamp));
        assert_eq!(find_stamp(stored, "feed", 0x123), None);
        assert_eq!(find_stamp(stored, "other", 0x1234), None);
    }

    #[test]
    fn rabbitmqs_own_decoder_reads_values_at_the_limits_of_each_width() {
        let numbers = [0, -1, 127, 128, i32::MAX].map(|it| (it.into(), SimpleValue::Int(it)));
        let numbers =
            numbers.into_iter().chain([1 << 31, i64::MIN].map(|it| (it, SimpleValue::Long(it))));
        let texts = [0, 255, 256].map(|length| "x".repeat(length));
        let texts = texts.map(|text| (HeaderValue::Text(text.clone()), text.as_str().into()));
        for (value, expected) in
            numbers.map(|(it, as_read)| (HeaderValue::Integer(it), as_read)).chain(texts)
        {
            let mut message = Message::new("m", "body");
            message.headers.push(("name".into(), value));
            let stored = [Encoder::default().head(&message, None).unwrap(), b"body"].concat();

            let (_, decoded) = Decoded::decode(&stored).unwrap();
            assert_eq!(decoded.application_properties().unwrap().get("name"), Some(&expected));
            assert_eq!(decoded.data(), Some(&b"body"[..]));
            assert!(decoded.header().unwrap().durable);
        }
    }
}
