//! JSON Pointers and added headers, in each kind of feed.

use bson::{Bson, Document, doc};
use dispatcher_core::{HeaderValue, Message, Record};
use dispatcher_runtime::encode::{Changes, Envelope, Events, HeaderError, Headers, Template};

use super::changes::change;
use super::outbox::{event, outbox};
use super::{body, commits, header, only_message, poison, record, text};

fn template(source: &str) -> Template {
    source.parse().unwrap()
}

fn headers(entries: &[(&str, &str)]) -> Headers {
    let add = |all: Headers, (name, source): &(&str, &str)| all.template(name, template(source));
    entries.iter().try_fold(Headers::new(), add).unwrap()
}

/// What a feed of commits, events, changes and an outbox makes of a document with `fields`.
fn records(routing_key: &str, added: &Headers, fields: &Document) -> [Record; 4] {
    let key = || template(routing_key);
    let commits = commits().routing_key(key()).headers(added.clone());
    let mut commit = doc! { "id": "c1", "events": [{ "type": "Paid" }] };
    commit.extend(fields.clone());
    let insert = change("insert", doc! { "documentKey": { "_id": 1 }, "fullDocument": fields });
    [
        record(commits.clone(), commit.clone()),
        record(Events::new(commits, Envelope::Magicbus), commit),
        record(Changes::new().routing_key(key()).headers(added.clone()), insert),
        record(outbox().routing_key(key()).headers(added.clone()), event(fields.clone())),
    ]
}

fn messages(routing_key: &str, added: &Headers, fields: &Document) -> [Message; 4] {
    records(routing_key, added, fields).map(|record| record.messages.unwrap().remove(0))
}

#[test]
fn a_pointer_fills_a_routing_key_and_a_missing_field_is_empty() {
    let fields = doc! { "meta": { "tenant": "acme", "a/b": [7, 8.0], "none": null } };
    let key = "{/meta/tenant}.{/meta/a~1b/1}.{/meta/none}.{/other}";
    for message in messages(key, &Headers::new(), &fields) {
        assert_eq!(message.routing_key, "acme.8..");
    }
}

#[test]
fn a_header_from_a_pointer_alone_keeps_its_type_and_an_empty_one_is_left_out() {
    let fields = doc! { "n": 7, "half": 0.5, "flag": false, "empty": "" };
    let cases = [
        ("n", "{/n}", Some(HeaderValue::Integer(7))),
        ("half", "{/half}", Some(HeaderValue::Float(0.5))),
        ("flag", "{/flag}", Some(HeaderValue::Bool(false))),
        ("joined", "v{/n}", Some(text("v7"))),
        ("collection", "own", Some(text("own"))),
        ("empty", "{/empty}", None),
        ("missing", "{/missing}", None),
    ];
    let added = headers(&cases.each_ref().map(|(name, source, _)| (*name, *source)));
    for message in messages("", &added, &fields) {
        for (name, _, value) in &cases {
            assert_eq!(header(&message, name), value.as_ref(), "{name}");
        }
    }
}

#[test]
fn a_subdocument_adds_its_fields_and_replaces_no_other_header() {
    let added = headers(&[("*", "{/h}"), ("x-*", "{/h}"), ("*", "{/gone}"), ("role", "{/gone}")]);
    let fields = doc! { "h": { "n": 1, "collection": "other", "role": "admin", "none": null } };
    for message in messages("", &added, &fields) {
        for name in ["n", "x-n"] {
            assert_eq!(header(&message, name), Some(&HeaderValue::Integer(1)));
        }
        assert_eq!([header(&message, "role"), header(&message, "none")], [None, None]);
        let has_other = |name| message.headers.contains(&(name, text("other")));
        assert!(has_other("x-collection".into()) && !has_other("collection".into()));
    }
}

#[test]
fn a_subdocument_that_cannot_be_headers_is_poison() {
    let many: Document = (0..1001).map(|n| (n.to_string(), Bson::Int32(n))).collect();
    for (value, cause) in [
        (Bson::from("text"), "it is not a document"),
        (doc! { "BCC": "other.queue" }.into(), "as routing keys"),
        (doc! { "": 1 }.into(), "from 1 to 255 bytes"),
        (doc! { "x".repeat(256): 1 }.into(), "from 1 to 255 bytes"),
        (many.into(), "over 1000 fields"),
    ] {
        for record in records("", &headers(&[("*", "{/h}")]), &doc! { "h": value }) {
            let why = record.messages.unwrap_err().to_string();
            assert!(why.contains("{/h} cannot be sent as headers") && why.contains(cause), "{why}");
        }
    }
}

#[test]
fn a_header_that_could_never_be_sent_is_refused_when_it_is_added() {
    for (name, source, error) in [
        ("", "a", HeaderError::Length),
        (&*"x".repeat(256), "a", HeaderError::Length),
        (&*format!("{}*", "x".repeat(255)), "{/h}", HeaderError::Length),
        ("CC", "a", HeaderError::Reserved),
        ("*", "{tenant}", HeaderError::NotAPointer),
        ("x-*", "{/a}{/b}", HeaderError::NotAPointer),
    ] {
        assert_eq!(Headers::new().template(name, template(source)).unwrap_err(), error);
    }
}

#[test]
fn a_pointer_looks_in_the_event_and_then_in_its_commit() {
    let encoder = Events::new(commits().routing_key(template("{/region}")), Envelope::Magicbus);
    let commit = doc! { "id": "c1", "region": "eu", "events": [{ "region": "us" }, {}] };
    let messages = record(encoder, commit).messages.unwrap();
    assert_eq!([&*messages[0].routing_key, &*messages[1].routing_key], ["us", "eu"]);
}

#[test]
fn a_pointer_looks_in_the_key_of_a_change_that_has_no_document() {
    let encoder = Changes::new().routing_key(template("{/region}.{/total}"));
    let delete = change("delete", doc! { "documentKey": { "_id": 1, "region": "eu" } });
    assert_eq!(only_message(encoder, delete).routing_key, "eu.");
}

#[test]
fn masstransit_has_the_added_headers_in_its_envelope() {
    let encoder = outbox().envelope(Envelope::MassTransit).headers(headers(&[("*", "{/h}")]));
    let message = only_message(encoder, event(doc! { "h": { "n": 1 } }));
    assert_eq!(body(&message)["headers"]["n"], 1);
}

#[test]
fn header_names_count_against_the_size_of_a_commits_events() {
    let encoder = Events::new(commits().headers(headers(&[("*", "{/h}")])), Envelope::Magicbus);
    let names: Document = (0..10).map(|n| (n.to_string().repeat(255), Bson::Int32(n))).collect();
    let commit = doc! { "id": "c1", "h": names, "events": vec![doc! {}; 90_000] };
    assert!(poison(encoder, commit).contains("over 256 MiB"));
}
