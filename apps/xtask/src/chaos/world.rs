//! The servers and the daemons in which faults are caused.

use std::time::{Duration, Instant};

use anyhow::Result;
use dispatcher_testkit::{
    Consumer, Daemon, Feed, Ledger, Mongo, MongoOptions, Proxy, Rabbit, RabbitOptions, TEST_TIMEOUT,
};
use serde_json::json;

use crate::bench::Table;
use crate::cargo;

pub(super) const LEASE: Duration = Duration::from_secs(3);

/// A replica set and a broker cluster of three nodes each, and a feed in each watch mode.
pub(super) struct World {
    pub(super) feeds: Vec<Lane>,
    /// One in front of each broker node. Only the daemons go through them.
    pub(super) proxies: Vec<Proxy>,
    pub(super) mongo: Mongo,
    pub(super) rabbit: Rabbit,
    pub(super) random: fastrand::Rng,
}

/// One feed, with two daemons that compete for it.
pub(super) struct Lane {
    pub(super) mode: &'static str,
    pub(super) feed: Feed,
    pub(super) daemons: [Daemon; 2],
    pub(super) ledger: Ledger,
    pub(super) consumer: Consumer,
}

impl World {
    pub(super) async fn start(seed: u64, ordering: &str) -> Result<Self> {
        let dispatcherd = cargo::binary("dispatcherd")?;
        eprintln!("starting three MongoDB nodes and three RabbitMQ nodes");
        // Small enough to roll in seconds, and large enough for a member that was down to catch up.
        let mongo = MongoOptions::new().three_nodes().arg("--oplogSize=16").arg("--syncdelay=1");
        let (mongo, rabbit) =
            tokio::join!(Mongo::start(mongo), Rabbit::start(RabbitOptions::new().three_nodes()));
        let proxies = rabbit.proxies();
        let uris: Vec<_> = proxies.iter().map(|proxy| rabbit.uri_via(proxy)).collect();
        let mut feeds = Vec::new();
        for mode in ["changeStream", "oplog"] {
            let mut feed = Feed::create(&dispatcherd, &mongo, &rabbit).await;
            feed.redeclare_queue(&rabbit, json!({ "x-queue-type": "quorum" })).await;
            feed.set("feed.watch_mode", mode).set("rabbitmq.uri", uris.clone());
            feed.set("feed.ordering", ordering);
            feed.set("lease.ttl", humantime::format_duration(LEASE).to_string());
            // With the default, each replay would send nearly the whole run again.
            feed.set("feed.replay_lookback", "30s");
            let daemons = [feed.start().await, feed.spawn()];
            let consumer = rabbit.consume(&feed.queue);
            feeds.push(Lane { mode, feed, daemons, ledger: Ledger::new(30), consumer });
        }
        Ok(Self { feeds, proxies, mongo, rabbit, random: fastrand::Rng::with_seed(seed) })
    }

    /// Waits until as many different commits have arrived as are written now.
    pub(super) async fn catch_up(&self) -> bool {
        let deadline = Instant::now() + TEST_TIMEOUT;
        for lane in &self.feeds {
            let written = lane.ledger.written();
            loop {
                lane.daemons.iter().for_each(|daemon| daemon.assert_running());
                let audit = lane.ledger.audit(lane.consumer.ids());
                if audit.written - audit.lost.len() >= written {
                    break;
                } else if Instant::now() > deadline {
                    return false;
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
        true
    }

    /// Prints the counts, and says whether order held and nothing was made up.
    pub(super) fn report(&self, title: String) -> bool {
        let columns = ["Watch mode", "Written", "Lost", "Duplicated", "Out of order"];
        let (mut table, mut sound) = (Table::new(title, &columns), true);
        for lane in &self.feeds {
            let audit = lane.ledger.audit(lane.consumer.ids());
            let counts =
                [audit.written, audit.lost.len(), audit.duplicated, audit.out_of_order.len()];
            table.row([lane.mode.to_owned()].into_iter().chain(counts.map(|n| n.to_string())));
            sound &= audit.out_of_order.is_empty() && audit.unexpected.is_empty();
        }
        table.print();
        sound
    }
}
