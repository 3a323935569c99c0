//! The checks that only an outbox has.

use dispatcher_config::{Finding, Verdict};
use dispatcher_core::raw::Fields;
use dispatcher_core::{Fault, OutboxFields, Pointer};
use dispatcher_mongo_history::newest_document;

use crate::feed::Feed;

const CHECK: &str = "message";

/// Makes a message of the newest document, which shows a field that is named wrongly.
pub(super) async fn check_sample(feed: &Feed, fields: &OutboxFields) -> Result<Finding, Fault> {
    let newest = newest_document(&feed.mongo, &feed.keys.database, &feed.keys.collection).await?;
    let Some(document) = newest else {
        return Ok(Finding::new(Verdict::Skip, CHECK, "the outbox has no document to try"));
    };
    let messages = match feed.new_encoder(None).encode(&document).messages {
        Ok(messages) => messages,
        Err(fault) => {
            let fault = fault.with_context("the newest document cannot be published");
            return Ok(Finding::of_fault(Verdict::Warn, CHECK, &fault));
        }
    };
    let aggregate_type = feed.keys.routing_key.is_none().then(|| Pointer::field("aggregatetype"));
    let optional = [
        ("outbox.key", &fields.key),
        ("outbox.type", &fields.message_type),
        ("outbox.order", &fields.order),
        ("routing_key", &aggregate_type),
    ];
    let lacking = Vec::from_iter(optional.into_iter().filter_map(|(key, field)| {
        let field = field.as_ref().filter(|field| field.get_in(Fields::of(&document)).is_none())?;
        Some(format!("{field} (see {key})"))
    }));
    let described = messages.iter().map(|message| {
        let headers = Vec::from_iter(message.headers.iter().map(|(name, _)| &**name));
        format!("the routing key {:?} and the headers {}", message.routing_key, headers.join(", "))
    });
    let detail = format!("the newest document gets {}", String::from_iter(described));
    Ok(if lacking.is_empty() {
        Finding::new(Verdict::Ok, CHECK, detail)
    } else {
        Finding::new(Verdict::Warn, CHECK, format!("{detail}, but lacks {}", lacking.join(" and ")))
            .with_fix("if the documents have these values elsewhere, set those keys")
    })
}
