use bson::{Bson, Document, RawDocumentBuf, doc};
use dispatcher_core::FaultClass;
use dispatcher_runtime::encode::{Changes, Encoder, Envelope, Events, Headers};
use dispatcher_testkit::Mutator;

use super::changes::change;
use super::outbox::{event, outbox};
use super::{body, commits, tapeworm_commits};

/// Damages both the bytes and the structure of `original`.
fn assert_publishable_or_poison(mut encoder: impl Encoder, original: &RawDocumentBuf) {
    let mut mutator = Mutator::new(1);
    let tree = Document::try_from(original.clone()).unwrap();
    let (mut published, mut poisoned) = (0, 0);
    for round in 0..2000 {
        let document = match round % 2 {
            0 => mutator.raw_document(original.as_bytes()),
            _ => RawDocumentBuf::try_from(&mutator.document(&tree)).unwrap(),
        };
        let record = encoder.encode(&document);
        assert!(!record.reference.id.is_empty());
        match record.messages {
            Ok(messages) => messages.iter().for_each(|message| {
                assert!((1..=255).contains(&message.id.len()) && message.routing_key.len() <= 255);
                assert!(message.headers.iter().all(|(name, _)| (1..=255).contains(&name.len())));
                if message.content_type.contains("json") {
                    body(message);
                }
                published += 1;
            }),
            Err(fault) => {
                assert_eq!(fault.class(), FaultClass::Poison);
                poisoned += 1;
            }
        }
    }
    assert!(published > 100 && poisoned > 100, "{published} published, {poisoned} poison");
}

#[test]
fn a_damaged_commit_is_publishable_or_poison() {
    let (commit, _) = &tapeworm_commits()[1];
    let keyed = commits().routing_key("{partitionId}.{streamId}".parse().unwrap());
    assert_publishable_or_poison(keyed, commit);
    for envelope in [Envelope::Magicbus, Envelope::MassTransit, Envelope::CloudEvents] {
        assert_publishable_or_poison(Events::new(commits(), envelope), commit);
    }
}

#[test]
fn a_damaged_change_is_publishable_or_poison() {
    let rest = doc! {
        "documentKey": { "_id": { "a": 1 } },
        "fullDocument": { "n": [1, 2] },
        "updateDescription": { "updatedFields": { "n": 1 }, "removedFields": ["m"] },
        "to": { "db": "a", "coll": "b" },
    };
    let event = RawDocumentBuf::try_from(&change("update", rest)).unwrap();
    assert_publishable_or_poison(Changes::new(), &event);
}

#[test]
fn a_damaged_outbox_document_is_publishable_or_poison() {
    let headers = Headers::new().template("*", "{/headers}".parse().unwrap()).unwrap();
    let plain = outbox().headers(headers).routing_key("{/headers/region}".parse().unwrap());
    for payload in [Bson::from(doc! { "n": [1, i64::MAX] }), r#"{"n":[1,"two"]}"#.into()] {
        let fields = doc! { "payload": payload, "headers": { "region": "eu" }, "tracestate": "a" };
        let document = RawDocumentBuf::try_from(&event(fields)).unwrap();
        assert_publishable_or_poison(plain.clone(), &document);
        for envelope in [Envelope::Magicbus, Envelope::MassTransit, Envelope::CloudEvents] {
            assert_publishable_or_poison(plain.clone().envelope(envelope), &document);
        }
    }
}
