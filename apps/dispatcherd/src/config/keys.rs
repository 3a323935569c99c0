//! Every config key, with its flag, variable and default.

use dispatcher_daemon::{Key, server_keys};

/// The keys of `[feed]` and of each `[feeds.NAME]`. Those whose default depends on `publish` have
/// none here, nor do those for which being unset means something of its own.
fn feed_keys(table: &str) -> [Key; 25] {
    let key = |name: &str| Key::new(format!("{table}.{name}"));
    let shared = table == "feed";
    let with = |name, default| if shared { key(name).default(default) } else { key(name) };
    let node =
        |key: Key, flag, variable| if shared { key.flag(flag).variable(variable) } else { key };
    [
        node(key("database"), "--database", "DATABASE"),
        node(key("collection"), "--collection", "COLLECTION"),
        node(key("exchange"), "--exchange", "EXCHANGE"),
        node(key("tenant"), "--tenant", "TENANT"),
        node(with("watch_mode", "changeStream"), "--watch-mode", "WATCH_MODE"),
        node(with("checkpoint_key", "dispatcher_resume"), "--checkpoint-key", "CHECKPOINT_KEY"),
        node(
            with("resume_collection", "tw_dispatcher_state"),
            "--resume-collection",
            "RESUME_COLLECTION",
        ),
        if shared { key("start").flag("--start") } else { key("start") },
        key("exchange_type"),
        with("declare_exchange", "true"),
        key("routing_key"),
        with("ordering", "stream"),
        with("max_in_flight", "1024"),
        with("max_in_flight_bytes", "16MiB"),
        with("checkpoint_interval", "250ms"),
        key("replay_lookback"),
        with("on_unroutable", "hold"),
        with("on_poison", "halt"),
        key("max_message_size"),
        with("json", "node"),
        with("publish", "commits"),
        key("envelope"),
        key("message_type"),
        with("publisher", "amqp"),
        key("checkpoint_file"),
    ]
}

pub(super) fn all() -> impl Iterator<Item = Key> {
    let process = [
        Key::new("lease.ttl").default("6s"),
        Key::new("limits.max_in_flight_bytes").default("64MiB"),
        Key::new("log.format").default("text"),
        Key::new("http.listen").flag("--http-listen"),
    ];
    server_keys().into_iter().chain(process).chain(feed_keys("feed")).chain(feed_keys("feeds.*"))
}
