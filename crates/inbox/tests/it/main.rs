//! The inbox against real replica sets.
#![allow(clippy::panic, clippy::unwrap_used)]

mod abandoned;
#[cfg(feature = "bus")]
mod chain;
mod checkpoints;
mod collections;
mod complete;
mod cost;
#[cfg(feature = "bus")]
mod emit;
mod failover;
#[cfg(feature = "bus")]
mod failures;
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
#[cfg(feature = "bus")]
mod streams;
#[cfg(all(feature = "bus", feature = "opentelemetry"))]
mod traces;
mod wait;
mod workers;
