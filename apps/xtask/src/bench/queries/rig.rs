//! The rate of writes and the servers' side of a measurement, for both scenarios.

use anyhow::{Result, ensure};
use bson::{Bson, doc};
use dispatcher_testkit::{Amqp, Daemon, QuerySite};

pub(super) const WRITES_PER_SECOND: u32 = 100;

/// What MongoDB has counted since it started.
pub(super) struct Counters {
    pub(super) finds: f64,
    pub(super) aggregates: f64,
    pub(super) get_mores: f64,
    /// Every read, write and command.
    pub(super) operations: f64,
}

impl Counters {
    pub(super) async fn read(site: &QuerySite) -> Result<Self> {
        let admin = site.database.client().database("admin");
        let status = admin.run_command(doc! { "serverStatus": 1 }).await?;
        let commands = status.get_document("metrics")?.get_document("commands")?;
        let total = |name| anyhow::Ok(commands.get_document(name)?.get_i64("total")? as f64);
        let operations = status.get_document("opcounters")?.values().filter_map(Bson::as_i64);
        Ok(Self {
            finds: total("find")?,
            aggregates: total("aggregate")?,
            get_mores: total("getMore")?,
            operations: operations.sum::<i64>() as f64,
        })
    }
}

/// Stops queryd, and deletes its queue from the shared broker.
pub(super) async fn stop(daemon: &Daemon, site: &QuerySite, amqp: &Amqp) -> Result<()> {
    ensure!(daemon.terminate().await.success(), "queryd failed:\n{}", daemon.output());
    amqp.delete_queue(&site.name("cq.register.queue")).await;
    Ok(())
}
