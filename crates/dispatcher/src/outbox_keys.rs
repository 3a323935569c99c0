//! The keys of `[feed.outbox]`.

use dispatcher_config::{Keys, Section};
use dispatcher_core::{Fault, OutboxFields, Pointer};
use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct OutboxKeys {
    id: Pointer,
    key: Option<Pointer>,
    #[serde(rename = "type")]
    message_type: Option<Pointer>,
    body: Pointer,
    content_type: Option<Pointer>,
    correlation_id: Option<Pointer>,
    order: Option<Pointer>,
    #[serde(default)]
    accept_unordered_replay: bool,
}

impl Keys for OutboxKeys {
    const DEFAULTS: &[(&str, &str)] = &[
        ("id", "/_id"),
        ("key", "/aggregateid"),
        ("type", "/type"),
        ("body", "/payload"),
        ("content_type", "/contentType"),
        ("correlation_id", "/correlationId"),
        ("accept_unordered_replay", "false"),
    ];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("id", "The field that holds the message id, as a JSON Pointer."),
        (
            "key",
            "The field that holds the ordering key. Documents with the same key arrive in order.",
        ),
        ("type", "The field that holds the message's type."),
        ("body", "The field that holds the body. \"/\" is the whole document."),
        ("content_type", "The field that holds the body's media type."),
        ("correlation_id", "The field that holds the correlation id."),
        (
            "order",
            "An indexed field whose value rises with each document of a key. A replay follows it. Unset, a replay follows the order of insertion, and halts where that is unknown, as after a failover.",
        ),
        (
            "accept_unordered_replay",
            "Whether a replay goes ahead where it cannot keep each key's order.",
        ),
    ];
}

impl OutboxKeys {
    /// Reads the table `outbox` of a feed.
    pub(crate) fn read(feed: &Section) -> Result<OutboxFields, Fault> {
        let section = feed.table("outbox");
        let keys: Self = section.read()?;
        if keys.order.as_ref().is_some_and(|order| order.query_path().is_none()) {
            return Err(section.invalid("order", "MongoDB cannot sort by this field").with_fix(
                "choose a field outside any array, whose name has no dot and no leading $",
            ));
        }
        let mut fields = OutboxFields::default();
        (fields.id, fields.key, fields.message_type) = (keys.id, keys.key, keys.message_type);
        (fields.body, fields.content_type) = (keys.body, keys.content_type);
        (fields.correlation_id, fields.order) = (keys.correlation_id, keys.order);
        fields.accept_unordered_replay = keys.accept_unordered_replay;
        Ok(fields)
    }

    /// Fails if one of the keys is set, for a config that has no outbox.
    pub(crate) fn refuse(feed: &Section) -> Result<(), Fault> {
        let section = feed.table("outbox");
        let is_set = |key: &&str| section.origin(key).is_some_and(|origin| origin != "default");
        Self::DESCRIPTIONS.iter().map(|(key, _)| *key).find(is_set).map_or(Ok(()), |key| {
            Err(section
                .invalid(key, "it applies to an outbox only")
                .with_fix("set publish = \"outbox\""))
        })
    }
}
