//! A [`Store`](dispatcher_core::Store) that keeps one feed's checkpoint in a JSON file, for one process at a time.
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

mod config;
mod disk;
mod store;

pub use config::FileStoreConfig;
pub use store::FileStore;
