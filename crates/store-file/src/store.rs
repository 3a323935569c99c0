//! The store port.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dispatcher_core::bson::DateTime;
use dispatcher_core::{Fault, Halt, Ownership, ResumeState, SnapshotRequest, Store};

use crate::disk::Disk;

/// A checkpoint file. It is locked from the first load or save until `release` or the drop.
#[derive(Debug)]
pub struct FileStore {
    disk: Arc<Mutex<Disk>>,
}

impl FileStore {
    /// `feed` is any text that says what the checkpoint is for. It is saved in the file, and a
    /// file that has another is refused. The folder must exist.
    pub fn new(path: impl Into<PathBuf>, feed: impl Into<String>) -> Self {
        Self { disk: Arc::new(Mutex::new(Disk::new(path.into(), feed.into()))) }
    }

    /// Reads the state without the lock, so that it works beside a running feed.
    pub async fn inspect(&self) -> Result<Option<ResumeState>, Fault> {
        self.on_disk(|disk| disk.read()).await
    }

    /// Why the feed halted, unless it has started again since.
    pub async fn halt(&self) -> Option<Halt> {
        self.on_disk(|disk| Ok(disk.halt())).await.ok()?
    }

    /// The stored requests for snapshots, including those that the feed has accepted.
    pub async fn snapshot_requests(&self) -> Result<Vec<SnapshotRequest>, Fault> {
        self.on_disk(|disk| disk.requests()).await
    }

    /// Stores a request beside the checkpoint, also while a feed runs.
    pub async fn request_snapshot(&self, request: &SnapshotRequest) -> Result<(), Fault> {
        let request = request.clone();
        self.on_disk(move |disk| disk.add_request(&request)).await
    }

    /// Replaces what the file holds, even a damaged state. It fails while another store has the
    /// file locked. It also fails if the file belongs to another source: that is, if its `feed`
    /// text differs from this store's in the part before any ` -> `.
    pub async fn reset(&mut self, state: ResumeState) -> Result<(), Fault> {
        self.on_disk(|disk| disk.reset(state, false)).await
    }

    /// Like [`reset`](Self::reset), but it also replaces the state of another source.
    pub async fn force_reset(&mut self, state: ResumeState) -> Result<(), Fault> {
        self.on_disk(|disk| disk.reset(state, true)).await
    }

    /// The work goes on if its caller is cancelled, and the mutex keeps later work apart from it.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Disk) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let disk = Arc::clone(&self.disk);
        let task = tokio::task::spawn_blocking(move || {
            work(&mut disk.lock().unwrap_or_else(PoisonError::into_inner))
        });
        task.await.map_err(|error| Fault::transient(format!("cannot reach the disk: {error}")))?
    }
}

impl Store for FileStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        // A feed that refuses the file must leave the halt of the feed that it belongs to.
        self.on_disk(|disk| disk.load().and_then(|state| disk.forget_halt().map(|()| state))).await
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let state = state.clone();
        self.on_disk(move |disk| disk.save(state)).await
    }

    async fn acquire(&mut self, _: Duration) -> Result<Ownership, Fault> {
        self.on_disk(Disk::lock).await.map(|()| Ownership::Sole)
    }

    async fn record_halt(&mut self, fault: &Fault) -> Result<(), Fault> {
        let halt = Halt::new(fault, DateTime::now());
        // A refused file is not this feed's, and shows its cause to anyone who reads it.
        self.on_disk(move |disk| disk.read().map_or(Ok(()), |_| disk.record_halt(&halt))).await
    }

    async fn release(&mut self) -> Result<(), Fault> {
        self.on_disk(|disk| {
            disk.unlock();
            Ok(())
        })
        .await
    }
}
