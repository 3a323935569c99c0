//! Whether a replica set has a majority.

use std::time::Duration;

use bson::doc;
use dispatcher_core::Fault;

use crate::MongoLink;

impl MongoLink {
    /// Fails unless the last write reaches a majority within 5 s.
    ///
    /// Without a majority a primary still answers, while change streams and saves wait in silence.
    pub async fn await_majority(&self) -> Result<(), Fault> {
        const TRIES: u32 = 50;
        let caught_up =
            self.call("ask for the last write", Duration::from_secs(15), async |client| {
                let (admin, mut first) = (client.database("admin"), None);
                for _ in 0..TRIES {
                    let hello = admin.run_command(doc! { "isMaster": 1 }).await?;
                    let writes = hello.get_document("lastWrite")?;
                    let time =
                        |name| writes.get_document(name).and_then(|time| time.get_timestamp("ts"));
                    let wanted = *first.get_or_insert(time("opTime")?);
                    if time("majorityOpTime").is_ok_and(|majority| majority >= wanted) {
                        return Ok(true);
                    }
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                Ok(false)
            });
        caught_up.await?.then_some(()).ok_or_else(|| {
            Fault::transient("the replica set's last write has reached no majority in 5 s")
                .with_fix("look in rs.status() for a member that is down or behind")
        })
    }
}
