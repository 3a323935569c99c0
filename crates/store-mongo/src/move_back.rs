//! The way back from the central state.

use bson::doc;
use dispatcher_core::Fault;

use crate::checkpoint::Stored;
use crate::transfer::transfer;
use crate::{MongoStore, fitness};

impl MongoStore {
    /// Moves the checkpoint and the quarantine from the central state to the feed's own database. It
    /// fails while a lease is held, and says whether there was anything to move.
    pub async fn move_back(&self) -> Result<bool, Fault> {
        let home = self.reader.home.as_ref().ok_or_else(|| {
            Fault::config("the config has no central state to move the checkpoint from")
                .with_fix("run this command with the config that has [state]")
        })?;
        let (central, own) = (self.location.read().await?, home.read().await?);
        let epoch = |stored: &Option<Stored>| stored.as_ref().map_or(0, Stored::epoch);
        let is_newer = epoch(&central) > 0 && epoch(&central) >= epoch(&own);
        let Some(central) = central.filter(|_| is_newer) else {
            // A takeover that was interrupted has left only its mark.
            let marked = doc! { "dispatcherd.epoch": epoch(&own), "dispatcherd.movedTo": self.location.namespace() };
            let unmark = doc! { "$unset": { "dispatcherd.movedTo": true }, "$inc": { "dispatcherd.epoch": 2_i64 } };
            let is_marked = own.as_ref().is_some_and(|own| own.moved_to().is_some());
            return Ok(is_marked && home.update("move the checkpoint back", marked, unmark).await?);
        };
        for (stored, location) in [(Some(&central), &self.location), (own.as_ref(), home)] {
            if let Some(owner) = location.owner_of(stored).await? {
                return Err(Fault::fatal(format!("{owner:?} holds the lease on {location}"))
                    .with_fix(
                        "stop every instance that runs this feed, then run the command again",
                    ));
            }
        }
        fitness::verify(home).await?;
        if transfer((&self.location, &central), (home, own.as_ref())).await? {
            return Ok(true);
        }
        Err(Fault::transient(format!("{} has changed meanwhile", self.location))
            .with_fix("stop every instance that runs this feed, then run the command again"))
    }
}
