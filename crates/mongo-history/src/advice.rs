//! Warns of what would halt a replay, while there is still time to change it.

use std::time::{Duration, Instant};

use dispatcher_core::Fault;
use tracing::{debug, warn};

use crate::catalog::Catalog;
use crate::index::Index;
use crate::{hints, layout};

const INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// tapeworm creates a collection's indexes one after another.
const NEW_COLLECTION_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Advice {
    /// `None` if it logs nothing.
    due: Option<Instant>,
}

impl Advice {
    pub(crate) fn new() -> Self {
        Self { due: Some(Instant::now()) }
    }

    pub(crate) fn silence(&mut self) {
        self.due = None;
    }

    /// Live delivery does not depend on any of this, so a failure to ask is no fault.
    pub(crate) async fn log_if_due(&mut self, catalog: &Catalog, is_missing: bool) {
        let (Some(due), now) = (&mut self.due, Instant::now()) else { return };
        if is_missing {
            *due = now + NEW_COLLECTION_WAIT;
        } else if now >= *due {
            *due = now + RETRY_INTERVAL;
            match log(catalog).await {
                Ok(()) => *due = now + INTERVAL,
                Err(fault) => debug!("{fault}"),
            }
        }
    }
}

async fn log(catalog: &Catalog) -> Result<(), Fault> {
    if let Err(fault) = hints::choose(catalog, &Index::OF_TAPEWORM).await? {
        warn!(fix = fault.fix(), "a replay would halt if the feed lost its position: {fault}");
    }
    let Catalog { link, database, name } = catalog;
    for warning in layout::collection_warnings(link, database, name).await? {
        warn!("{warning}");
    }
    Ok(())
}
