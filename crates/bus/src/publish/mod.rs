//! Publishing events and sending commands.

mod connection;
mod declarer;
mod publisher;
mod publishing;

pub(crate) use connection::{Outbound, PublishConnection};
pub use publisher::{Publisher, PublisherBuilder};
pub use publishing::Publishing;
