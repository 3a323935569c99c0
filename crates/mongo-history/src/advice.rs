//! Warns of what would halt a replay, while there is still time to change it.

use std::time::{Duration, Instant};

use bson::RawDocument;
use dispatcher_core::{Fault, OutboxFields};
use tracing::{debug, warn};

use crate::catalog::Catalog;
use crate::index::Index;
use crate::shape::{self, Shape};
use crate::{hints, layout, outbox_order};

const INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// tapeworm creates a collection's indexes one after another.
const NEW_COLLECTION_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Advice {
    /// `None` if it logs nothing.
    due: Option<Instant>,
    /// `None` for an event store.
    outbox: Option<OutboxFields>,
    /// Whether a document of an event store has been looked at.
    has_seen_document: bool,
}

impl Advice {
    pub(crate) fn new(outbox: Option<OutboxFields>) -> Self {
        Self { due: Some(Instant::now()), outbox, has_seen_document: false }
    }

    /// A collection that was empty at the start shows only now whether it is an event store.
    pub(crate) fn note_document(&mut self, catalog: &Catalog, document: &RawDocument) {
        let is_first = !std::mem::replace(&mut self.has_seen_document, true);
        if is_first
            && self.due.is_some()
            && self.outbox.is_none()
            && Shape::of(document).is_foreign()
        {
            let fault = shape::not_commits(catalog);
            warn!(fix = fault.fix(), "{fault}");
        }
    }

    pub(crate) fn note_deleting_writer(&self, catalog: &Catalog) {
        if self.due.is_some() {
            warn!(
                fix = "make the writer leave its documents, and set after_delivery = \"delete\"",
                "a writer of {catalog} inserts and deletes documents in one transaction, so its \
                 events cannot be recovered if the feed loses its position"
            );
        }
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
            match log(catalog, self.outbox.as_ref()).await {
                Ok(()) => *due = now + INTERVAL,
                Err(fault) => debug!("{fault}"),
            }
        }
    }
}

async fn log(catalog: &Catalog, outbox: Option<&OutboxFields>) -> Result<(), Fault> {
    let index = match outbox {
        Some(fields) => {
            let concerns = outbox_order::concerns(catalog, fields).await?;
            concerns.order.inspect(|fault| warn!(fix = fault.fix(), "{fault}"));
            concerns.index
        }
        None => hints::choose(catalog, &Index::OF_TAPEWORM).await?.err(),
    };
    if let Some(fault) = index {
        warn!(fix = fault.fix(), "a replay would halt if the feed lost its position: {fault}");
    }
    for warning in layout::warnings(catalog).await? {
        warn!("{warning}");
    }
    Ok(())
}
