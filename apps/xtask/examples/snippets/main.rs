//! The Rust snippets of the docs, each inside the code that its page leaves out. They are compiled
//! and never run. `cargo xtask lint snippets` checks that they match the pages.
#![allow(dead_code, unused_variables)]

// The snippets keep the layout that they have in the docs.
#[rustfmt::skip]
mod bus;
#[rustfmt::skip]
mod embedding;
#[rustfmt::skip]
mod inbox;
#[rustfmt::skip]
mod outbox;
#[rustfmt::skip]
mod queries;
#[rustfmt::skip]
mod testing;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
