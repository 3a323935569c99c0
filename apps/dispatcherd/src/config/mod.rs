//! Turns the config layers into values that cannot be invalid.

mod feed;
mod keys;

use std::collections::HashMap;
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::Start;
use dispatcher_daemon::{Config, Error, Layers, Listen, Origin, Section, Size};
use dispatcher_mongo_link::MongoLink;
pub(crate) use feed::{Checkpoint, Content, Destination, ExchangeType, Feed, WatchMode};

use crate::cli::Flags;
use crate::features;

/// All that a command needs to know.
pub(crate) struct Setup {
    pub(crate) mongo: MongoLink,
    /// The commands that only read MongoDB work without a broker's address.
    #[cfg(feature = "amqp")]
    pub(crate) broker: Result<dispatcher_adapter_amqp::Connector, Error>,
    /// Those that `--feed` chose, or all.
    pub(crate) feeds: Vec<Feed>,
    pub(crate) budget: Size,
    pub(crate) listen: Option<Listen>,
}

pub(crate) fn layers(flags: &Flags) -> Result<Config, Error> {
    let layers = Layers::new("DISPATCHERD", keys::all()).files(&flags.config)?;
    Ok(layers.variables()?.flags(flags.values()).finish())
}

impl Setup {
    pub(crate) fn new(config: &Config, chosen: &[String]) -> Result<Self, Error> {
        let mongo = config.mongodb()?;
        let feeds = choose(feeds(config)?, chosen)?;
        Ok(Self {
            mongo: size_pool(mongo, feeds.len())?,
            #[cfg(feature = "amqp")]
            broker: config.rabbitmq(),
            feeds,
            budget: config.section("limits").require("max_in_flight_bytes")?,
            listen: config.section("http").get("listen")?,
        })
    }

    /// Fails if a feed publishes to a broker whose settings are missing or wrong.
    pub(crate) fn require_broker(&self) -> Result<(), Error> {
        #[cfg(feature = "amqp")]
        if self.feeds.iter().any(|feed| feed.exchange().is_some()) {
            self.broker.as_ref().map_err(Error::clone)?;
        }
        Ok(())
    }

    /// The feed of a command that must not guess which one is meant.
    pub(crate) fn only_feed(&self) -> Result<&Feed, Error> {
        match self.feeds.as_slice() {
            [feed] => Ok(feed),
            feeds => Err(Error::usage("this command works on one feed, and there are several")
                .with_fix(format!("pass --feed with one of {}", names(feeds)))),
        }
    }
}

pub(crate) fn parse_time(text: &str) -> Result<DateTime, &'static str> {
    let mut text = text.trim().to_uppercase().replacen(' ', "T", 1);
    // `date +%z` writes the offset without its colon.
    if let [.., b'+' | b'-', _, _, b'0'..=b'9', b'0'..=b'9'] = text.as_bytes() {
        text.insert(text.len() - 2, ':');
    }
    DateTime::parse_rfc3339_str(text)
        .map_err(|_| "it must be an RFC 3339 time with its zone, such as 2025-03-01T12:00:00Z")
}

pub(crate) fn parse_start(text: &str) -> Result<Start, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "now" => Ok(Start::Now),
        "beginning" => Ok(Start::Beginning),
        time => parse_time(time).map(Start::Time).map_err(
            |_| "it must be now, beginning, or an RFC 3339 time such as 2025-03-01T12:00:00Z",
        ),
    }
}

/// Refuses a key whose value needs an adapter that this build left out.
pub(crate) fn require_feature(section: &Section, key: &str, feature: &str) -> Result<(), Error> {
    if features::has(feature) {
        return Ok(());
    }
    Err(section
        .invalid(key, format_args!("this build lacks the Cargo feature `{feature}`"))
        .with_fix(format!("change {key}, or build dispatcherd with --features {feature}")))
}

/// A feed can keep one connection in a waiting `getMore`. It needs a second for its saves and
/// its lease, and the pool opens connections only as they are needed.
fn size_pool(link: MongoLink, feeds: usize) -> Result<MongoLink, Error> {
    let waiting = MongoLink::waiting_connections(feeds);
    let feeds = u32::try_from(feeds).unwrap_or(u32::MAX);
    let wanted = feeds.saturating_mul(2).saturating_add(4);
    match link.pool_limit() {
        Some(limit) if limit as usize <= waiting => {
            return Err(Error::usage(format!(
                "maxPoolSize={limit} in the MongoDB URI leaves no connection for checkpoints, \
                 since the feeds can keep {waiting} waiting for commits"
            ))
            .with_fix(format!("remove maxPoolSize, or raise it to {wanted}")));
        }
        Some(limit) if limit < feeds.saturating_mul(2) => {
            tracing::warn!("maxPoolSize={limit} can make feeds wait for each other; use {wanted}");
        }
        _ => {}
    }
    Ok(link.pool_size(wanted))
}

fn feeds(config: &Config) -> Result<Vec<Feed>, Error> {
    let lease = config.section("lease");
    let ttl: Duration = lease.require("ttl")?;
    if ttl < Duration::from_millis(100) {
        return Err(lease.invalid("ttl", "it must be at least 100ms"));
    }
    let mut sections = config.named_sections("feeds", "feed");
    if sections.is_empty() {
        sections.push(("default", config.section("feed")));
    }
    let mut feeds: Vec<Feed> =
        sections.iter().map(|(name, keys)| Feed::new(name, keys, ttl)).collect::<Result<_, _>>()?;
    refuse_shared_checkpoints(&feeds)?;
    refuse_leftover_tenant(&feeds, &sections)?;
    hide_checkpoints_from_change_feeds(&mut feeds);
    Ok(feeds)
}

fn refuse_shared_checkpoints(feeds: &[Feed]) -> Result<(), Error> {
    let mut owners = HashMap::new();
    for Feed { name, checkpoint, .. } in feeds {
        if let Some(other) = owners.insert(checkpoint, name) {
            let key = match checkpoint {
                Checkpoint::Document { .. } => "checkpoint_key",
                Checkpoint::File(_) => "checkpoint_file",
            };
            return Err(Error::usage(format!(
                "the feeds {other:?} and {name:?} would share the checkpoint {checkpoint}"
            ))
            .with_fix(format!("set a different {key} for each of them")));
        }
    }
    Ok(())
}

/// The Node tool ran one database a process. Its `TENANT`, left in the environment, would send
/// another database's commits to that tenant's queues.
fn refuse_leftover_tenant(feeds: &[Feed], sections: &[(&str, Section)]) -> Result<(), Error> {
    let leftover = Origin::Variable("TENANT".to_owned());
    for (feed, (_, keys)) in feeds.iter().zip(sections) {
        let shares = |other: &&Feed| other.tenant == feed.tenant && other.database != feed.database;
        if keys.origin("tenant") == Some(&leftover)
            && let Some(other) = feeds.iter().find(shares)
        {
            let cause = format!(
                "the feeds {:?} and {:?} read different databases, and would have this one tenant",
                feed.name, other.name
            );
            return Err(keys
                .invalid("tenant", cause)
                .with_fix("unset TENANT, or set tenant for each feed"));
        }
    }
    Ok(())
}

/// Two feeds that each published the other's saves would wake each other for ever.
fn hide_checkpoints_from_change_feeds(feeds: &mut [Feed]) {
    let checkpoints: Vec<_> = feeds.iter().map(|feed| feed.checkpoint.clone()).collect();
    for feed in feeds {
        let Content::Changes { excluded, .. } = &mut feed.content else { continue };
        for checkpoint in &checkpoints {
            if let Checkpoint::Document { database, collection, .. } = checkpoint
                && *database == feed.database
            {
                excluded.insert(collection.clone());
            }
        }
    }
}

fn choose(mut feeds: Vec<Feed>, chosen: &[String]) -> Result<Vec<Feed>, Error> {
    if let Some(name) = chosen.iter().find(|name| feeds.iter().all(|feed| feed.name != **name)) {
        return Err(Error::usage(format!("the config has no feed {name:?} (flag --feed)"))
            .with_fix(format!("choose from {}", names(&feeds))));
    }
    feeds.retain(|feed| chosen.is_empty() || chosen.contains(&feed.name));
    Ok(feeds)
}

fn names(feeds: &[Feed]) -> String {
    feeds.iter().map(|feed| feed.name.as_str()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone_in_any_usual_spelling() {
        let noon = Ok(DateTime::from_millis(1_740_830_400_000));
        for text in
            ["2025-03-01T12:00:00Z", " 2025-03-01 17:30:00+05:30", "2025-03-01t07:00:00-0500"]
        {
            assert_eq!(parse_time(text), noon, "{text}");
        }
        for text in ["2025-03-01", "2025-03-01T12:00:00", "01-03-2025", "+é00", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
