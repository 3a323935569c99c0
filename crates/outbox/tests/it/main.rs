//! `emit` against real servers. The inbox's tests cover `emit` in a handler, and traces.
#![allow(clippy::panic, clippy::unwrap_used)]

mod documents;
mod fixture;
mod refusals;
mod transactions;
