//! Runs the feeds of a config, as that config, the databases and the other instances change.
//!
//! `slots` says which feeds should run, and `running` starts and stops their tasks. The other files
//! are the loops and requests that change the slots.

#[cfg(feature = "store-mongo")]
mod central;
#[cfg(feature = "store-mongo")]
mod dropped;
mod handle;
#[cfg(feature = "store-mongo")]
mod handover;
mod local;
mod probe;
mod reports;
mod running;
mod shared;
mod slots;

pub use handle::Fleet;
pub use running::Running;
