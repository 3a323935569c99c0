//! Requests for snapshots, which are kept in the checkpoint's document.

use bson::{Bson, doc};
use dispatcher_core::{Fault, SnapshotRequest};

use crate::MongoStore;
use crate::checkpoint::Stored;
use crate::store::MAX_RACES;

const FIELD: &str = "dispatcherd.snapshotRequests";

impl MongoStore {
    /// The stored requests, including those that the feed has accepted.
    pub async fn snapshot_requests(&self) -> Result<Vec<SnapshotRequest>, Fault> {
        if let Some(instance) = &self.shared {
            return Ok(instance.snapshot_requests(&self.location.key));
        }
        Ok(self.location.read().await?.as_ref().map(Stored::requests).unwrap_or_default())
    }

    /// Stores a request beside the checkpoint, which must exist. It needs no lease.
    pub async fn request_snapshot(&self, request: &SnapshotRequest) -> Result<(), Fault> {
        let encode = |requests: &[SnapshotRequest]| {
            bson::serialize_to_bson(requests)
                .map_err(|error| Fault::fatal(format!("cannot encode the request: {error}")))
        };
        for _ in 0..MAX_RACES {
            let Some(stored) = self.location.read().await? else { break };
            let (state, mut requests) = (stored.state().ok().flatten(), stored.requests());
            request.add_to(&mut requests, state.as_ref().and_then(|it| it.progress.snapshots()))?;
            let unchanged =
                doc! { FIELD: { "$eq": stored.own("snapshotRequests").unwrap_or(&Bson::Null) } };
            let change = doc! { "$set": { FIELD: encode(&requests)? } };
            if self.location.update("request a snapshot", unchanged, change).await? {
                return Ok(());
            }
        }
        Err(Fault::transient(format!("{} has changed meanwhile", self.location))
            .with_fix("run the command again"))
    }
}
