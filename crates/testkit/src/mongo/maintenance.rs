//! What an operator does to a replica set of one member while its clients keep running.

use std::time::Duration;

use bson::{Timestamp, doc};

use super::{Mongo, MongoOptions};
use crate::server::{Server, copy_files};
use crate::{Scratch, Signal};

impl MongoOptions {
    /// Makes an idle primary write to its oplog every second, and not every ten.
    pub fn frequent_noops(self) -> Self {
        self.arg("--setParameter=periodicNoopIntervalSecs=1")
    }
}

impl Mongo {
    /// Runs the only member as a standalone server until `meanwhile` ends, and then as a member again.
    pub async fn while_standalone(&self, meanwhile: impl Future<Output = ()>) {
        let member = self.stop_only_member().await;
        let alone = member.without(&["--replSet"]);
        alone.start().await;
        meanwhile.await;
        alone.end(Signal::SIGKILL).await;
        self.restart().await;
    }

    /// Copies the only member's files while it is stopped. It then comes back in a higher term than it
    /// will reach on the copy.
    pub async fn back_up(&self) -> Scratch {
        let backup = Scratch::new("backup");
        let member = self.stop_only_member().await;
        copy_files(data_folder(member), &backup.path().to_string_lossy());
        self.restart().await;
        self.admin(doc! { "replSetStepDown": 1, "force": true }).await;
        self.primary().await;
        backup
    }

    /// Starts the only member on the files of a [backup](Self::back_up).
    pub async fn restore_backup(&self, backup: &Scratch) {
        let data = data_folder(self.stop_only_member().await);
        std::fs::remove_dir_all(data).expect("a data folder");
        copy_files(&backup.path().to_string_lossy(), data);
        self.restart().await;
    }

    /// Moves the cluster time ahead, as a clock that is set forward does, and writes an oplog entry at
    /// the new time. The server must have no logins, so that it takes an unsigned time.
    pub async fn advance_clock(&self, by: Duration) -> Timestamp {
        let client = self.client().await;
        let hello = self.admin(doc! { "hello": 1 }).await;
        let mut clock = hello.get_document("$clusterTime").expect("a cluster time").clone();
        let mut time = clock.get_timestamp("clusterTime").expect("a cluster time");
        time.time += u32::try_from(by.as_secs()).expect("a short time");
        clock.insert("clusterTime", time);
        let mut session = client.start_session().await.expect("a session");
        session.advance_cluster_time(&bson::deserialize_from_document(clock).expect("a clock"));
        let note = doc! { "appendOplogNote": 1, "data": { "msg": "the clock was set forward" } };
        let admin = client.database("admin");
        admin.run_command(note).session(&mut session).await.expect("an oplog note");
        time
    }

    async fn stop_only_member(&self) -> &Server {
        let [member] = self.owned() else { panic!("a replica set of one member") };
        self.admin(doc! { "fsync": 1 }).await;
        member.end(Signal::SIGKILL).await;
        member
    }
}

fn data_folder(member: &Server) -> &str {
    member.argument("--dbpath=").expect("a data folder")
}
