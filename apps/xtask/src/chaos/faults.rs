//! Each fault lasts a random time, and is then fixed.

use std::time::Duration;

use bson::doc;
use clap::ValueEnum;
use dispatcher_testkit::{Proxy, Signal, eventually};
use futures_util::future::join_all;
use mongodb::options::WriteConcern;
use tokio::time::sleep;

use super::world::{LEASE, Lane, World};

const STORE_CALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Fault {
    /// SIGKILL to each feed's owner
    KillOwner,
    /// SIGTERM to each feed's owner
    StopOwner,
    /// SIGSTOP to each feed's owner, for longer than its lease
    FreezeOwner,
    /// SIGHUP to every daemon
    HangUp,
    /// The oplog rolls while every daemon is down
    RollOplog,
    /// The primary steps down
    StepDown,
    /// SIGKILL to the primary
    KillPrimary,
    /// SIGSTOP to the primary
    FreezePrimary,
    /// The primary blocks all writes, for longer than a call's time limit
    LockPrimary,
    /// The links to the broker swallow everything, and are cut
    SwallowMessages,
    /// The links to the broker swallow its replies, and are cut
    SwallowConfirms,
    /// SIGKILL to one broker node
    KillBrokerNode,
    /// SIGSTOP to every broker node
    FreezeBroker,
    /// A memory alarm on the broker
    Alarm,
}

impl Fault {
    pub(super) async fn cause(self, world: &mut World) {
        let time = Duration::from_millis(world.random.u64(500..5000));
        let node = world.random.usize(..3);
        let World { feeds, proxies, mongo, rabbit, .. } = world;
        match self {
            Self::KillOwner | Self::StopOwner => {
                for lane in feeds {
                    let owner = lane.owner().await;
                    match self {
                        Self::KillOwner => lane.daemons[owner].kill().await,
                        _ => assert!(lane.daemons[owner].terminate().await.success()),
                    }
                    lane.daemons[owner] = lane.feed.spawn();
                }
                sleep(time).await;
            }
            Self::FreezeOwner => {
                let freeze = async |lane: &Lane| {
                    let owner = &lane.daemons[lane.owner().await];
                    owner.signal(Signal::SIGSTOP);
                    sleep(LEASE + time).await;
                    owner.signal(Signal::SIGCONT);
                };
                join_all(feeds.iter().map(freeze)).await;
            }
            Self::HangUp => {
                for daemon in feeds.iter().flat_map(|lane| &lane.daemons) {
                    // Until it serves, a new process may not have set up its signals.
                    daemon.metric("leader").await;
                    daemon.signal(Signal::SIGHUP);
                    daemon.wait_for_output("SIGHUP").await;
                }
                sleep(time).await;
            }
            Self::RollOplog => {
                join_all(feeds.iter().flat_map(|lane| &lane.daemons).map(|one| one.kill())).await;
                mongo.roll_oplog().await;
                for lane in feeds.iter_mut() {
                    lane.daemons = [lane.feed.spawn(), lane.feed.spawn()];
                }
                for lane in feeds {
                    eventually("a replay", async || lane.replays().await > 0.0).await;
                }
            }
            Self::StepDown => mongo.step_down().await,
            Self::KillPrimary => {
                let primary = mongo.primary().await;
                mongo.kill_node(primary).await;
                sleep(time).await;
                mongo.start_node(primary).await;
                feeds[0].wait_for_every_member().await;
            }
            Self::FreezePrimary => {
                let primary = mongo.primary().await;
                mongo.freeze_node(primary).await;
                sleep(time * 2).await;
                mongo.thaw_node(primary).await;
                feeds[0].wait_for_every_member().await;
            }
            Self::LockPrimary => {
                let admin = mongo.client().await.database("admin");
                admin.run_command(doc! { "fsync": 1, "lock": true }).await.expect("a lock");
                sleep(STORE_CALL_LIMIT + time).await;
                admin.run_command(doc! { "fsyncUnlock": 1 }).await.expect("the same primary");
            }
            Self::SwallowMessages => swallow(proxies, Proxy::swallow, time).await,
            Self::SwallowConfirms => swallow(proxies, Proxy::swallow_replies, time).await,
            Self::KillBrokerNode => {
                rabbit.kill_node(node).await;
                sleep(time).await;
                rabbit.start_node(node).await;
            }
            Self::FreezeBroker => {
                rabbit.freeze().await;
                sleep(time).await;
                rabbit.thaw().await;
            }
            Self::Alarm => {
                rabbit.alarm(true).await;
                sleep(time).await;
                rabbit.alarm(false).await;
            }
        }
    }
}

async fn swallow(proxies: &[Proxy], how: fn(&Proxy), time: Duration) {
    let swallowed = || proxies.iter().map(|proxy| proxy.counts().swallowed).sum::<u64>();
    let before = swallowed();
    proxies.iter().for_each(how);
    eventually("bytes to be swallowed", async || swallowed() > before).await;
    sleep(time).await;
    for proxy in proxies {
        proxy.heal();
        proxy.cut();
    }
}

impl Lane {
    async fn owner(&self) -> usize {
        eventually("an owner", async || {
            let leaders = join_all(self.daemons.iter().map(|daemon| daemon.metric("leader"))).await;
            leaders.iter().position(|leads| *leads > 0.0)
        })
        .await
    }

    async fn replays(&self) -> f64 {
        join_all(self.daemons.iter().map(|daemon| daemon.metric("replays_total")))
            .await
            .iter()
            .sum()
    }

    /// A second fault before this would take the majority away.
    async fn wait_for_every_member(&self) {
        let marks = self.feed.database.collection("marks");
        eventually("every member to take a write", async || {
            marks.insert_one(doc! {}).write_concern(WriteConcern::nodes(3)).await
        })
        .await;
    }
}
