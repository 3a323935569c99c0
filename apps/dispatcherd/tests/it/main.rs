//! dispatcherd as its users meet it: the real binary, against real servers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod check;
mod checkpoint;
mod collections;
mod config;
mod connecting;
mod delivery;
mod deploy;
mod feeds;
mod health;
mod indexes;
mod mongosh;
mod other_products;
mod program;
mod quarantine;
mod replay;
mod replay_selection;
mod running;
mod subscribers;
mod usage;
