//! Publishes a tapeworm event store's commits from MongoDB to RabbitMQ.

// The config describes every adapter, so a build without a default one leaves parts of it unread.
#![cfg_attr(
    not(all(feature = "changestream", feature = "amqp", feature = "store-mongo")),
    allow(dead_code, unused_imports, unused_variables)
)]

mod adapters;
mod cli;
mod commands;
mod config;
mod features;

fn main() -> std::process::ExitCode {
    dispatcher_daemon::run(commands::execute(dispatcher_daemon::parse_arguments()))
}
