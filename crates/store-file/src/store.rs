//! The store port.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dispatcher_core::{Fault, Ownership, ResumeState, Store};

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

    /// Replaces whatever the file holds, even another feed's state or a damaged one. It is refused
    /// while another store has the file.
    pub async fn reset(&mut self, state: ResumeState) -> Result<(), Fault> {
        self.on_disk(|disk| disk.reset(state)).await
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
        self.on_disk(Disk::load).await
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let state = state.clone();
        self.on_disk(move |disk| disk.save(state)).await
    }

    async fn acquire(&mut self, _: Duration) -> Result<Ownership, Fault> {
        self.on_disk(Disk::lock).await.map(|()| Ownership::Sole)
    }

    async fn release(&mut self) -> Result<(), Fault> {
        self.on_disk(|disk| {
            disk.unlock();
            Ok(())
        })
        .await
    }
}
