//! The bus against a real broker and the real magicbus, and its parts that need neither.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod app;
mod envelopes;
mod failed;
mod faults;
mod held;
mod interop;
mod matching;
mod middleware;
mod ordering;
mod outcomes;
mod publishing;
mod quorum_vhost;
mod repair;
mod retries;
mod routes;
mod stopping;
mod unreadable;
