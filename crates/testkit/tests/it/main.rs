//! The testkit's own promises: other tests' proofs rest on them.
#![cfg(test)]

mod process;
mod proxy;
mod servers;
