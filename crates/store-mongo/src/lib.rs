//! Checkpoints, leases and quarantine records in MongoDB.
//!
//! A feed's checkpoint and lease share one document, which the Node package
//! `tapeworm_dispatcher_mdb_rmq` can read and write as well. The store needs the actions `find`,
//! `insert` and `update`, and no others. A [`CentralState`] keeps the documents of many feeds in one
//! database, where it needs `remove` too.
//!
//! ```
//! use dispatcher_mongo_link::MongoLink;
//! use dispatcher_store_mongo::MongoStore;
//!
//! # async fn example() -> Result<(), dispatcher_core::Fault> {
//! let link = MongoLink::from_uri("mongodb://localhost/?replicaSet=rs0")?;
//! let store = MongoStore::new(link, "shop").feed("tw_master_commits", "tw.commits.exchange");
//! println!("owned by {:?}", store.inspect().await?.owner);
//! # Ok(())
//! # }
//! ```

mod adoption;
mod central;
mod checkpoint;
mod config;
mod control;
mod fitness;
mod identity;
mod inspect;
mod inspection;
mod instance;
mod location;
mod move_back;
mod node;
mod quarantine;
mod quarantine_records;
mod requests;
mod store;
mod transfer;

pub use central::{CentralState, CheckpointView};
pub use checkpoint::owner_name;
pub use config::MongoStoreConfig;
pub use inspection::Inspection;
pub use instance::{FleetView, Instance};
pub use quarantine::Quarantined;
pub use store::MongoStore;
