//! What this build has in it.

use dispatcher_config::Section;
use dispatcher_core::Fault;

/// Keys that a build accepts even without their adapter, so that one config serves every build.
pub(crate) const KEYS_OF_EVERY_BUILD: [&str; 21] = [
    "feed.exchange",
    "feed.exchange_type",
    "feed.declare_exchange",
    "feed.stream",
    "feed.partitions",
    "feed.stream_max_age",
    "feed.stream_max_bytes",
    "feed.deduplicate",
    "feed.resume_collection",
    "feed.checkpoint_key",
    "feed.checkpoint_file",
    "feed.feed_id",
    "feed.adopt_legacy_checkpoint",
    "rabbitmq.uri",
    "rabbitmq.uri_file",
    "rabbitmq.stream_uri",
    "rabbitmq.stream_uri_file",
    "rabbitmq.heartbeat",
    "rabbitmq.tls.ca_file",
    "rabbitmq.tls.cert_file",
    "rabbitmq.tls.key_file",
];

/// The keys of `[feed]` that only a feed of changes takes, which every build accepts too.
pub(crate) const KEYS_OF_CHANGES: [&str; 10] = [
    "collections",
    "exclude_collections",
    "operations",
    "filter",
    "include_fields",
    "exclude_fields",
    "full_document",
    "before",
    "on_history_lost",
    "snapshot_rate",
];

/// The error for a key whose value needs an adapter that this build left out.
pub(super) fn missing_feature(section: &Section, key: &str, feature: &str) -> Fault {
    section
        .invalid(key, format_args!("this build lacks the Cargo feature `{feature}`"))
        .with_fix(format!("change {key}, or build with --features {feature}"))
}
