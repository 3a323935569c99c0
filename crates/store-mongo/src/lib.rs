//! Checkpoints, leases and quarantine records in MongoDB.
//!
//! A feed's checkpoint and lease share one document, which the Node package
//! `tapeworm_dispatcher_mdb_rmq` can read and write as well. The store needs the actions `find`,
//! `insert` and `update`, and no others.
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
mod checkpoint;
mod config;
mod fitness;
mod identity;
mod inspect;
mod location;
mod node;
mod quarantine;
mod requests;
mod store;

pub use config::MongoStoreConfig;
pub use inspect::Inspection;
pub use quarantine::Quarantined;
pub use store::MongoStore;
