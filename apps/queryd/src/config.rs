//! Every config key, and the service that they describe.

use std::num::NonZeroUsize;
use std::time::Duration;

use dispatcher_daemon::{Config, Error, Key, Layers, Size, refuse_split_list, server_keys};
use dispatcher_query_runtime::Topology;
use dispatcher_query_runtime::service::{Limits, Pattern, Registry, Service};

use crate::cli::Flags;

/// A reply holds a whole result, and must fit the broker's largest possible message.
const LARGEST_RESULT: usize = 256 << 20;
/// A request is stored in one document.
const LARGEST_REQUEST: usize = 8 << 20;

pub(crate) fn layers(flags: &Flags) -> Result<Config, Error> {
    refuse_split_list("--config", flags.config.len())?;
    refuse_split_list("--allow", flags.allow.len())?;
    let keys = [
        Key::new("queries.allow").flag("--allow"),
        Key::new("queries.feed").default("embedded"),
        Key::new("limits.max_queries").default("10000"),
        Key::new("limits.max_request_size").default("64KiB"),
        Key::new("limits.max_result_size").default("4MiB"),
        Key::new("limits.max_run_time").default("5s"),
        Key::new("registry.database").default("cqdb"),
        Key::new("registry.collection").default("cqcoll"),
        Key::new("registry.state_collection").default("cqstate"),
        Key::new("topology.changes_exchange").default("log.publisher.ex"),
        Key::new("topology.changes_queue").default("cq.executor.queue"),
        Key::new("topology.register_exchange").default("cq.client.register.ex"),
        Key::new("topology.register_queue").default("cq.register.queue"),
        Key::new("topology.remove_exchange").default("cq.client.remove.ex"),
        Key::new("topology.remove_queue").default("cq.remove.queue"),
        Key::new("topology.reply_exchange").default("cq.client.callback.ex"),
        Key::new("lease.ttl").default("6s"),
        Key::new("log.format").default("text"),
        Key::new("http.listen").flag("--http-listen"),
    ];
    let allow = (!flags.allow.is_empty()).then(|| flags.allow.join(","));
    let values = [
        ("--mongodb-uri", flags.mongodb_uri.as_deref()),
        ("--rabbitmq-uri", flags.rabbitmq_uri.as_deref()),
        ("--allow", allow.as_deref()),
        ("--http-listen", flags.http_listen.as_deref()),
    ];
    let layers = Layers::new("QUERYD", server_keys().into_iter().chain(keys));
    Ok(layers.files(&flags.config)?.variables()?.flags(values).finish())
}

pub(crate) fn service(config: &Config) -> Result<Service, Error> {
    let (mongo, lease) = (config.mongodb()?, config.section("lease"));
    if let Some(limit) = mongo.pool_limit().filter(|limit| *limit < 100) {
        tracing::warn!("maxPoolSize={limit} lets slow queries hold up the others; remove it");
    }
    let ttl: Duration = lease.require("ttl")?;
    if ttl < Duration::from_millis(100) {
        return Err(lease.invalid("ttl", "it must be at least 100ms"));
    }
    let service = Service::new(mongo, config.rabbitmq()?)
        .topology(topology(config)?)
        .registry(registry(config)?)
        .limits(limits(config)?)
        .lease_ttl(ttl);
    let service = allowed(config)?.into_iter().fold(service, Service::allow);
    let feeds = [("embedded", false), ("external", true)];
    let is_external = config.section("queries").choice("feed", &feeds)?.unwrap_or(false);
    Ok(if is_external { service.external_feed() } else { service })
}

pub(crate) fn topology(config: &Config) -> Result<Topology, Error> {
    let (section, mut topology) = (config.section("topology"), Topology::default());
    for (key, name) in [
        ("changes_exchange", &mut topology.changes_exchange),
        ("changes_queue", &mut topology.changes_queue),
        ("register_exchange", &mut topology.register_exchange),
        ("register_queue", &mut topology.register_queue),
        ("remove_exchange", &mut topology.remove_exchange),
        ("remove_queue", &mut topology.remove_queue),
        ("reply_exchange", &mut topology.reply_exchange),
    ] {
        *name = section.require(key)?;
    }
    topology
        .check()
        .map_err(|fault| Error::usage(fault.message()).with_fix("correct [topology]"))?;
    Ok(topology)
}

pub(crate) fn registry(config: &Config) -> Result<Registry, Error> {
    let (section, mut registry) = (config.section("registry"), Registry::default());
    registry.database = section.require("database")?;
    registry.collection = section.require("collection")?;
    registry.state_collection = section.require("state_collection")?;
    registry.check().map_err(|fault| section.invalid("state_collection", fault))?;
    Ok(registry)
}

/// Commas separate them too, since a variable cannot hold a list.
fn allowed(config: &Config) -> Result<Vec<Pattern>, Error> {
    let section = config.section("queries");
    let items = section.list("allow")?.join(",");
    let texts = items.split(',').map(str::trim).filter(|text| !text.is_empty());
    match texts.map(str::parse).collect::<Result<Vec<_>, _>>() {
        Ok(patterns) if patterns.is_empty() => Err(section.missing("allow")),
        patterns => patterns.map_err(|failure| section.invalid("allow", failure)),
    }
}

fn limits(config: &Config) -> Result<Limits, Error> {
    let (section, mut limits) = (config.section("limits"), Limits::default());
    let size = |key, most: usize| match section.require::<Size>(key)?.0.get() {
        size if size <= most => Ok(size),
        _ => Err(section.invalid(key, format_args!("it must be at most {}MiB", most >> 20))),
    };
    limits.max_queries = section.require::<NonZeroUsize>("max_queries")?.get();
    limits.max_request_size = size("max_request_size", LARGEST_REQUEST)?;
    limits.max_result_size = size("max_result_size", LARGEST_RESULT)?;
    limits.max_run_time = section.require("max_run_time")?;
    // To MongoDB a limit of zero is none.
    if !(Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&limits.max_run_time) {
        return Err(section.invalid("max_run_time", "it must be from 1ms to 1h"));
    }
    Ok(limits)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn the_defaults_are_the_librarys() {
        let config = layers(&crate::cli::Cli::parse_from(["queryd"]).flags).unwrap();
        assert_eq!(topology(&config), Ok(Topology::default()));
        assert_eq!(registry(&config), Ok(Registry::default()));
        assert_eq!(limits(&config), Ok(Limits::default()));
    }
}
