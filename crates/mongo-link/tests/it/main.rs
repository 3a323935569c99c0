//! Connecting to real MongoDB servers.
#![cfg(test)]

mod connecting;
mod following;
