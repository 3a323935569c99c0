//! Every config key, and the service that they describe.

use std::num::NonZeroUsize;
use std::time::Duration;

use dispatcher_amqp_link::Connector;
use dispatcher_config::{Config, Flag, Keys, Layers, Lease, Size};
use dispatcher_core::Fault;
use dispatcher_daemon::{HttpConfig, LogConfig, refuse_split_list};
use dispatcher_mongo_link::MongoLink;
use dispatcher_query_runtime::Topology;
use dispatcher_query_runtime::service::{Limits, Pattern, Registry, Service};
use serde::Deserialize;

use crate::cli::Flags;

/// A reply holds a whole result, and must fit the broker's largest possible message.
const LARGEST_RESULT: usize = 256 << 20;
/// A request is stored in one document.
const LARGEST_REQUEST: usize = 8 << 20;

#[derive(Deserialize)]
struct QueryKeys {
    allow: Vec<String>,
    feed: Option<ChangeFeed>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ChangeFeed {
    Embedded,
    External,
}

impl Keys for QueryKeys {
    const DEFAULTS: &[(&str, &str)] = &[("feed", "embedded")];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("allow", "The collections that clients may query, such as \"shop.orders\" or \"shop.*\"."),
        (
            "feed",
            "With embedded, queryd reads the changes from MongoDB itself. With external, dispatcherd sends them through RabbitMQ.",
        ),
    ];
}

#[derive(Deserialize)]
struct LimitKeys {
    max_queries: NonZeroUsize,
    max_request_size: Size,
    max_result_size: Size,
    max_total_query_size: Size,
    max_total_result_size: Size,
    max_run_time: Duration,
}

impl Keys for LimitKeys {
    const DEFAULTS: &[(&str, &str)] = &[
        ("max_queries", "10000"),
        ("max_request_size", "64KiB"),
        ("max_result_size", "4MiB"),
        ("max_total_query_size", "64MiB"),
        ("max_total_result_size", "128MiB"),
        ("max_run_time", "5s"),
    ];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("max_queries", "The most queries that can be registered."),
        ("max_request_size", "The largest request that a client may send."),
        ("max_result_size", "The largest result that a query may have."),
        ("max_total_query_size", "The memory for all queries together, without their results."),
        ("max_total_result_size", "The memory for the results of all queries together."),
        ("max_run_time", "How long MongoDB may spend on one run of a query."),
    ];
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RegistryKeys(Registry);

impl Keys for RegistryKeys {
    const DEFAULTS: &[(&str, &str)] =
        &[("database", "cqdb"), ("collection", "cqcoll"), ("state_collection", "cqstate")];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("database", "The database in which the registered queries are kept."),
        ("collection", "The collection of the registered queries."),
        ("state_collection", "The collection of queryd's own state, such as its lease."),
    ];
}

#[derive(Deserialize)]
#[serde(transparent)]
struct TopologyKeys(Topology);

impl Keys for TopologyKeys {
    const DEFAULTS: &[(&str, &str)] = &[
        ("changes_exchange", "log.publisher.ex"),
        ("changes_queue", "cq.executor.queue"),
        ("register_exchange", "cq.client.register.ex"),
        ("register_queue", "cq.register.queue"),
        ("remove_exchange", "cq.client.remove.ex"),
        ("remove_queue", "cq.remove.queue"),
        ("reply_exchange", "cq.client.callback.ex"),
    ];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("changes_exchange", "The exchange to which an external feed publishes changes."),
        ("changes_queue", "The queue from which queryd reads an external feed's changes."),
        ("register_exchange", "The exchange to which clients send their queries."),
        ("register_queue", "The queue from which queryd reads new queries and removals."),
        ("remove_exchange", "The exchange to which clients send the removal of a query."),
        (
            "remove_queue",
            "The queue in which release 0.1 took removals. queryd empties and deletes it.",
        ),
        ("reply_exchange", "The exchange to which queryd sends results."),
    ];
}

/// Every key, with its default.
pub(crate) fn declared() -> Layers {
    Connector::declare(MongoLink::declare(Layers::default()))
        .table::<QueryKeys>("queries")
        .table::<LimitKeys>("limits")
        .table::<RegistryKeys>("registry")
        .table::<TopologyKeys>("topology")
        .table::<Lease>("lease")
        .table::<LogConfig>("log")
        .table::<HttpConfig>("http")
}

pub(crate) fn layers(flags: &Flags) -> Result<Config, Fault> {
    refuse_split_list("--config", flags.config.len())?;
    refuse_split_list("--allow", flags.allow.len())?;
    let flag = |name, variable, key, value| Flag { name, variable, key, value };
    let allow = (!flags.allow.is_empty()).then(|| flags.allow.join(","));
    let keys = vec![
        flag("--mongodb-uri", Some("MONGODB_URI"), "mongodb.uri", flags.mongodb_uri.clone()),
        flag("--rabbitmq-uri", Some("RABBITMQ_URI"), "rabbitmq.uri", flags.rabbitmq_uri.clone()),
        flag("--allow", None, "queries.allow", allow),
        flag("--http-listen", None, "http.listen", flags.http_listen.clone()),
    ];
    Ok(declared().program("QUERYD", &flags.config, keys)?.finish())
}

pub(crate) fn service(config: &Config) -> Result<Service, Fault> {
    let mongo = MongoLink::from_config(config)?;
    if let Some(limit) = mongo.pool_limit().filter(|limit| *limit < 100) {
        tracing::warn!(
            "maxPoolSize={limit} lets slow queries hold up the \
             others; remove it from the MongoDB URI"
        );
    }
    config.section("http").read::<HttpConfig>()?;
    let service = Service::new(mongo, Connector::from_config(config)?)
        .topology(topology(config)?)
        .registry(registry(config)?)
        .limits(limits(config)?)
        .lease_ttl(Lease::ttl(config)?);

    let section = config.section("queries");
    let QueryKeys { allow, feed } = section.read()?;
    // Commas separate patterns too, since a variable cannot hold a list.
    let texts = allow.iter().flat_map(|item| item.split(',')).map(str::trim);
    let patterns: Result<Vec<Pattern>, _> =
        texts.filter(|text| !text.is_empty()).map(str::parse).collect();
    let patterns = patterns.map_err(|failure| section.invalid("allow", failure))?;
    if patterns.is_empty() {
        return Err(section.missing("allow"));
    }
    let service = patterns.into_iter().fold(service, Service::allow);
    Ok(if feed == Some(ChangeFeed::External) { service.external_feed() } else { service })
}

pub(crate) fn topology(config: &Config) -> Result<Topology, Fault> {
    let TopologyKeys(topology) = config.section("topology").read()?;
    let invalid = |fault: Fault| {
        Fault::config(fault.message())
            .with_fix("change that name under [topology]; `queryd config` shows where it is set")
    };
    topology.check().map_err(invalid)?;
    Ok(topology)
}

pub(crate) fn registry(config: &Config) -> Result<Registry, Fault> {
    let section = config.section("registry");
    let RegistryKeys(registry) = section.read()?;
    registry.check().map_err(|fault| section.invalid("state_collection", fault))?;
    Ok(registry)
}

fn limits(config: &Config) -> Result<Limits, Fault> {
    let (section, mut limits) = (config.section("limits"), Limits::default());
    let keys: LimitKeys = section.read()?;
    let at_most = |most: usize, key, Size(size)| match size.get() {
        size if size <= most => Ok(size),
        _ => Err(section.invalid(key, format_args!("it must be at most {}MiB", most >> 20))),
    };
    limits.max_queries = keys.max_queries.get();
    limits.max_request_size = at_most(LARGEST_REQUEST, "max_request_size", keys.max_request_size)?;
    limits.max_result_size = at_most(LARGEST_RESULT, "max_result_size", keys.max_result_size)?;
    limits.max_total_query_size = keys.max_total_query_size.0.get();
    limits.max_total_result_size = keys.max_total_result_size.0.get();
    limits.max_run_time = keys.max_run_time;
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
