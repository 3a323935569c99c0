//! The real machine in a simulated world.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod random;
mod recovery;
mod rules;
mod sim;
