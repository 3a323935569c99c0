//! Publishing events and sending commands.

mod declarer;
mod publisher;
mod publishing;
mod send;

pub(crate) use declarer::{Declarer, Outbound};
pub use publisher::{Publisher, PublisherBuilder};
pub use publishing::Publishing;
