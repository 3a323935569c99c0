//! The runtime, without servers.
#![allow(clippy::unwrap_used)]

mod dispatcher;
mod encode;
