//! The encodings, the reusable parts, and the state machine in a simulation.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod appending;
mod balance;
mod commit;
mod deletion;
mod encoding;
mod keyed;
mod large_records;
mod lease;
mod outbox;
mod random;
mod recovery;
mod rules;
mod sim;
mod tracker;
