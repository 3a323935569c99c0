//! queryd and its clients against real servers.
#![cfg(test)]

mod batches;
mod catalog;
mod check;
mod client;
mod commands;
mod convergence;
mod counts;
mod deploy;
mod differential;
mod embedded;
mod failures;
mod installations;
mod lifecycle;
mod maintenance;
mod matching;
mod names;
mod node;
mod operating;
mod ordering;
mod owners;
mod peer;
mod privacy;
mod protocol;
mod refusals;
mod signals;
mod stalls;
mod work;

use dispatcher_query_runtime::{Client, Connector, Topology};
use dispatcher_testkit::{Mongo, QuerySite, Rabbit};

const QUERYD: &str = env!("CARGO_BIN_EXE_queryd");

/// On the shared servers.
async fn site() -> QuerySite {
    site_on(Mongo::shared().await, Rabbit::shared().await).await
}

async fn site_on(mongo: &Mongo, rabbit: &Rabbit) -> QuerySite {
    let mut site = QuerySite::create(QUERYD, mongo, rabbit).await;
    // A lease that a busy machine lets run out would send results that no test expects.
    site.set("lease.ttl", "60s").set("limits.max_run_time", "60s");
    site
}

fn registry(site: &QuerySite, collection: &str) -> mongodb::Collection<bson::Document> {
    site.database.client().database(&site.name("cqdb")).collection(collection)
}

fn rust_client(site: &QuerySite, uri: &str) -> Client {
    Client::new(Connector::from_uri(uri).unwrap()).topology(topology(site))
}

fn topology(site: &QuerySite) -> Topology {
    let mut topology = Topology::default();
    topology.register_exchange = site.name(&topology.register_exchange);
    topology.remove_exchange = site.name(&topology.remove_exchange);
    topology.reply_exchange = site.name(&topology.reply_exchange);
    topology
}
