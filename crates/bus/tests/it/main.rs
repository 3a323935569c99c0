//! The bus against a real broker and the real magicbus, and its parts that need neither.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod app;
mod envelopes;
mod failed;
mod faults;
mod held;
mod interop;
mod limits;
mod matching;
mod metrics;
mod middleware;
mod ordering;
mod outcomes;
mod processes;
mod publishing;
mod quorum_vhost;
mod rabbitmq_4_3;
mod repair;
mod retries;
mod routes;
mod stopping;
mod streams;
mod unreadable;
