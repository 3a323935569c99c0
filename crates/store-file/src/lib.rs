//! A [`Store`] that keeps one feed's checkpoint in a JSON file, for one process at a time.
//!
//! A save writes `<file>.tmp`, syncs it, renames it over the file and syncs the folder, so a crash
//! or a power cut leaves either the old state or the new one. A lock on `<file>.lock` keeps a
//! second process out, and ends with the process that holds it. There is no quarantine.
//!
//! ```no_run
//! use dispatcher_core::Store;
//! use dispatcher_store_file::FileStore;
//!
//! # async fn example() -> Result<(), dispatcher_core::Fault> {
//! let mut store = FileStore::new("/var/lib/dispatcherd/acme.json", "shop.commits -> events");
//! println!("{:?}", store.load().await?);
//! # Ok(())
//! # }
//! ```

mod disk;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use disk::Disk;
use dispatcher_core::{Fault, Ownership, ResumeState, Store};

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
