//! Connecting to real MongoDB servers.
#![cfg(test)]

mod atlas;
mod certificates;
mod connecting;
mod following;
mod options;
mod replacing;
mod restores;
mod timeouts;
