//! The rules, with no servers.
#![cfg(test)]

mod bench;
mod comparisons;
mod convergence;
mod engine;
mod limits;
mod matching;
mod requests;
mod view;
