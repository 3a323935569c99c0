//! The tests of the manual. `src/lib.rs` describes them.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod guides;
mod links;
mod output;
mod shell;
mod steps;

use std::path::Path;

/// The repository's top folder.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}
