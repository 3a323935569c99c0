//! The inbox against real replica sets.
#![allow(clippy::panic, clippy::unwrap_used)]

mod checkpoints;
mod complete;
mod cost;
mod failover;
mod fixture;
mod formats;
mod holes;
mod indexes;
mod maintenance;
#[cfg(feature = "bus")]
mod middleware;
mod once;
#[cfg(feature = "bus")]
mod projector;
mod refusals;
#[cfg(feature = "bus")]
mod repeats;
mod store;
mod wait;
mod workers;
