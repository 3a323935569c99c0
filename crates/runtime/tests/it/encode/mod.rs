//! From documents to messages.
#![allow(clippy::unwrap_used)]

mod changes;
mod commits;
mod events;
mod exact_values;
mod headers;
mod hostile;
mod outbox;
mod templates;

use bson::{Document, RawDocumentBuf};
use dispatcher_core::{FaultClass, HeaderValue, Message, Record};
use dispatcher_runtime::encode::{Commits, Encoder};

/// The commits that tapeworm wrote, each with the JSON that Node makes of it.
fn tapeworm_commits() -> Vec<(RawDocumentBuf, String)> {
    let row = |line| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let bytes = hex::decode(row["bson"].as_str().unwrap()).unwrap();
        (RawDocumentBuf::from_bytes(bytes).unwrap(), row["json"].as_str().unwrap().to_owned())
    };
    include_str!("../../../../core/tests/data/tapeworm-commits.jsonl").lines().map(row).collect()
}

fn commits() -> Commits {
    Commits::new("shop", "commits")
}

fn record(mut encoder: impl Encoder, document: Document) -> Record {
    encoder.encode(&RawDocumentBuf::try_from(&document).unwrap())
}

fn only_message(encoder: impl Encoder, document: Document) -> Message {
    let [message] = record(encoder, document).messages.unwrap().try_into().unwrap();
    message
}

/// Why the document is poison.
fn poison(encoder: impl Encoder, document: Document) -> String {
    let fault = record(encoder, document).messages.map(drop).unwrap_err();
    assert_eq!(fault.class(), FaultClass::Poison);
    assert!(fault.fix().is_some(), "{fault}");
    fault.to_string()
}

fn body(message: &Message) -> serde_json::Value {
    serde_json::from_slice(&message.body).unwrap()
}

fn header<'a>(message: &'a Message, name: &str) -> Option<&'a HeaderValue> {
    message.headers.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
}

fn text(text: &str) -> HeaderValue {
    HeaderValue::Text(text.into())
}
