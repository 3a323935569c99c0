//! Reading a RabbitMQ stream, one message at a time.

mod connection;
mod cursor;
mod options;
mod reader;
mod subscription;

pub use options::{Start, Stream};
pub use subscription::StreamSubscription;
