//! Tests of the manual. `cargo xtask test links::` checks every relative link and anchor in the
//! repository's Markdown files. `cargo xtask test guides::` follows the guides and the README's
//! quick start as they are written. `tests/it/guides.rs` lists the pages, and those that it leaves out.
//!
//! # How a guide is run
//!
//! A guide gets an empty folder outside the workspace, one Bash session, and a MongoDB and a
//! RabbitMQ of its own, because the names that it uses are fixed. The variables `MONGODB_URI`,
//! `RABBITMQ_URI` and `CHECKOUT` are set as `docs/README.md` tells the reader to set them. A
//! guide that uses `$STREAM_URI` gets a broker with the stream plug-in, and its URI in that variable.
//!
//! The guide's code blocks are taken in order, and a block's info string says what to do with it:
//!
//! | Info string | The test |
//! |---|---|
//! | `sh` | Runs the commands. Each must succeed. A command that ends in `&` keeps running |
//! | `sh fails` | Runs the commands. One must fail |
//! | `sh retry` | Runs the commands again and again, until they print the `text` block that follows |
//! | `text` | Waits until these lines have been printed, since the start of the last `sh` block |
//! | `LANGUAGE file=PATH` | Writes the block to that file, in the session's current folder |
//! | `LANGUAGE skip` | Passes over the block. Rust cannot be skipped, since nothing else compiles it |
//!
//! Any other block is an error. An HTML comment that begins with `<!-- sh` is run like an `sh`
//! block, for what the reader does by hand or already has.
//!
//! The lines of a `text` block must be printed whole and in that order, on standard output or
//! standard error. Other lines may come between them. `…` stands for any text within a line, and a
//! run of spaces matches any other.
//!
//! # What differs from a reader's machine
//!
//! - `cargo install --path` only verifies its path. The `dispatcherd` and `queryd` that
//!   `cargo test --workspace` has built are on `PATH`. `cargo test -p manual` does not build them.
//! - A guide's Rust project is built offline with the versions in the workspace's `Cargo.lock`,
//!   without debug information, and in the workspace's target folder. Its features are its own.
//! - npm prefers its cache, and runs no install scripts.
