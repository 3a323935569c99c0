//! The way back from the central state.

use dispatcher_core::Fault;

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
        let Some(central) = central.filter(|central| central.epoch() > 0) else { return Ok(false) };
        if own.as_ref().is_some_and(|own| own.epoch() > central.epoch()) {
            return Ok(false);
        }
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
