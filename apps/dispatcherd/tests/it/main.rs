//! dispatcherd as its users meet it: the real binary, against real servers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod broker_certificates;
mod broker_options;
mod broker_permissions;
mod check;
mod checkpoint;
mod collections;
mod config;
mod connecting;
mod delivery;
mod deploy;
mod feeds;
mod halts;
mod health;
mod indexes;
mod init;
mod large_records;
mod message_memory;
mod message_properties;
mod mistakes;
mod mongodb_link;
mod mongosh;
mod node_identity;
mod other_products;
mod program;
mod quarantine;
mod reference;
mod replay;
mod replay_selection;
mod restart_for_allocator;
mod running;
mod signals;
mod special_files;
mod subscribers;
mod usage;
