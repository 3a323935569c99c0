//! Events that could not be published as they were given.

use std::collections::HashMap;

use bson::{Bson, DateTime, doc};
use dispatcher_outbox::{ErrorKind, Event};
use serde_json::json;

use crate::fixture::{Shop, placed, with_payload};

async fn assert_refused(cases: impl IntoIterator<Item = (Event, &'static str)>) {
    let shop = Shop::new().await;
    for (event, words) in cases {
        let Err(error) = shop.emit(event).await else { panic!("accepted: {words}") };
        assert_eq!(error.kind(), ErrorKind::InvalidEvent, "{error}");
        assert!(error.to_string().contains(words), "{error}");
        let converted = mongodb::error::Error::from(error).to_string();
        assert!(converted.contains(words), "{converted}");
    }
    assert_eq!(shop.stored().await, []);
}

fn named(aggregate_type: &str, aggregate_id: &str, event_type: &str) -> Event {
    Event::new(aggregate_type, aggregate_id, event_type, &doc! {})
}

#[tokio::test]
async fn a_name_that_is_empty_or_too_long_for_amqp_is_refused() {
    let long = "é".repeat(128);
    assert_refused([
        (placed().id(""), "the id is empty"),
        (placed().id(&long), "the id has 256 bytes"),
        (placed().correlation_id(&long), "the correlation id has 256 bytes"),
        (placed().content_type(&long), "the content type has 256 bytes"),
        (named("order", "7", &long), "the event type has 256 bytes"),
        (named("order", "7", ""), "the event type is empty"),
        (named(&"x".repeat(243), "7", "placed"), "between 1 and 242 bytes"),
        (named("", "7", "placed"), "the aggregate type is empty"),
        (named("order", "", "placed"), "call `without_key`"),
    ])
    .await;
}

#[tokio::test]
async fn names_at_the_limit_are_accepted() {
    let (shop, longest) = (Shop::new().await, "x".repeat(255));
    let event = named(&longest[..242], "7", &longest).id(&longest);
    let id = shop.emit(event.correlation_id(&longest).content_type(&longest)).await.unwrap();
    assert_eq!(id, longest);
}

#[tokio::test]
async fn a_payload_that_the_body_would_not_keep_is_refused() {
    assert_refused([
        (with_payload(&()), "the payload is null"),
        (with_payload(&"text"), "use `Event::text`"),
        (with_payload(&7), "put it in a struct"),
        (with_payload(&doc! { "a": [{}, { "n": f64::INFINITY }] }), "`payload.a.1.n` is NaN or"),
        (with_payload(&[u64::MAX]), "has an integer above"),
        (with_payload(&[f64::NAN]), "NaN"),
        (with_payload(&doc! { "at": DateTime::MAX }), "`payload.at` is a date beyond"),
        (with_payload(&doc! { "key": Bson::MinKey }), "a min key"),
        (with_payload(&HashMap::from([((1, 2), 3)])), "cannot be stored as BSON"),
        (with_payload(&json!({ "a\0": 1 })), "cannot be stored as BSON"),
        (Event::bytes("order", "7", "scanned", vec![0; 15 << 20]), "the limit is 15 MiB"),
    ])
    .await;
}

#[tokio::test]
async fn an_extra_field_cannot_replace_a_standard_one() {
    assert_refused([
        (placed().field("_id", 1), "`_id` has the name of a standard field"),
        (placed().field("insertedAt", 1), "`insertedAt` has the name of a standard field"),
        (placed().field("traceparent", "x"), "`traceparent` has the name of a standard field"),
        (placed().field("a\0", 1), "NUL"),
    ])
    .await;
}
