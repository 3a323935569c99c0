//! The stream publisher against real brokers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cluster;
mod declaring;
mod fixture;
mod login;
mod messages;
