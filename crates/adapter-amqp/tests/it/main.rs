//! The publisher against a real broker. Each test pins a behaviour of amqprs or RabbitMQ.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod fixture;
mod large_messages;
mod limits;
mod links;
mod login;
mod messages;
mod sharing;
mod targets;
#[cfg(feature = "tls")]
mod tls;
