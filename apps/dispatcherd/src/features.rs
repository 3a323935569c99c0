//! What this build has in it.

use std::sync::LazyLock;

const FEATURES: [(&str, bool); 7] = [
    ("changestream", cfg!(feature = "changestream")),
    ("oplog", cfg!(feature = "oplog")),
    ("amqp", cfg!(feature = "amqp")),
    ("stdout", cfg!(feature = "stdout")),
    ("store-mongo", cfg!(feature = "store-mongo")),
    ("store-file", cfg!(feature = "store-file")),
    ("tls", cfg!(feature = "tls")),
];

/// The release and its Cargo features.
pub(crate) fn version() -> &'static str {
    static VERSION: LazyLock<String> = LazyLock::new(|| {
        let compiled: Vec<_> =
            FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name).collect();
        format!("{} (features: {})", env!("CARGO_PKG_VERSION"), compiled.join(", "))
    });
    &VERSION
}

pub(crate) fn has(feature: &str) -> bool {
    FEATURES.contains(&(feature, true))
}
