//! The table `[lease]`, which feeds and queryd share.

use std::time::Duration;

use dispatcher_core::Fault;

use crate::keys::Keys;
use crate::section::Config;

/// The keys of `[lease]`.
#[derive(Debug, serde::Deserialize)]
pub struct Lease {
    ttl: Duration,
}

impl Keys for Lease {
    const DEFAULTS: &[(&str, &str)] = &[("ttl", "6s")];
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "ttl",
        "How long the other instances wait before they take over from one that has crashed.",
    )];
}

impl Lease {
    /// How long a lease lasts without a renewal.
    pub fn ttl(config: &Config) -> Result<Duration, Fault> {
        let section = config.section("lease");
        let ttl =
            Some(section.read::<Self>()?.ttl).filter(|ttl| *ttl >= Duration::from_millis(100));
        ttl.ok_or_else(|| section.invalid("ttl", "it must be at least 100ms"))
    }
}
