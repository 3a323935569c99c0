//! Reads the live history that follows a replay's boundary, while the replay runs.

use dispatcher_core::{ClusterTime, CollectionId, Entry, Fault, FaultClass, Position, Source};

use crate::catalog::Catalog;

const READ_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct SinceBoundary {
    pub(crate) boundary: Position,
    /// Whether the live history has been opened at the boundary.
    pub(crate) has_begun: bool,
    /// Every write before this time has been read. `None` if the live history has lost the
    /// boundary: what followed is then left to another replay, whose boundary is later.
    known_until: Option<ClusterTime>,
    /// Whether the collection itself has been dropped, renamed or replaced.
    has_collection_gone: bool,
}

impl SinceBoundary {
    pub(crate) fn new(boundary: &Position) -> Self {
        let (known_until, boundary) = (Some(boundary.time), boundary.clone());
        Self { boundary, has_begun: false, known_until, has_collection_gone: false }
    }

    /// The next entries, or `None` once the history has been read past `time`.
    pub(crate) async fn next(
        &mut self,
        live: &mut impl Source,
        time: ClusterTime,
    ) -> Result<Option<Vec<Entry>>, Fault> {
        if self.known_until.is_none_or(|known| known > time) {
            return Ok(None);
        }
        let entries = match self.read(live).await {
            Err(fault) if fault.class() == FaultClass::PositionLost => {
                self.known_until = None;
                return Ok(None);
            }
            entries => entries?,
        };
        for entry in &entries {
            let Entry::Position(position) = entry else { continue };
            self.known_until = Some(position.time);
            self.has_collection_gone |= matches!(
                position.history.collection,
                CollectionId::Missing | CollectionId::Replaced
            );
        }
        Ok(Some(entries))
    }

    /// The scan of a collection that has gone ends like any other. Without the collection's id, the
    /// live history tells.
    pub(crate) async fn require_same_collection(
        mut self,
        catalog: &Catalog,
        live: &mut impl Source,
    ) -> Result<(), Fault> {
        if self.boundary.history.collection != CollectionId::Unknown {
            return catalog.require_id(self.boundary.history.collection).await;
        }
        let now = catalog.cluster_time().await?;
        while self.next(live, now).await?.is_some() {}
        if self.has_collection_gone {
            return Err(catalog.replaced(
                "the original collection was dropped, renamed or replaced during its replay",
            ));
        }
        Ok(())
    }

    async fn read(&mut self, live: &mut impl Source) -> Result<Vec<Entry>, Fault> {
        if !std::mem::replace(&mut self.has_begun, true) {
            live.open(&self.boundary).await?;
        }
        live.read(READ_BYTES).await
    }
}
