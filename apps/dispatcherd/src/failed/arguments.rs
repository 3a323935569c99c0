//! The command line of `failed`. Its doc comments are the help text.

use clap::{Args, Subcommand};

use crate::output::amqp_name;

#[derive(Subcommand)]
pub(crate) enum Failed {
    /// List the oldest failed messages with their reasons; they stay in the queue
    #[command(after_help = "Example:\n  dispatcherd failed list shop.billing.subscribe --limit 5")]
    List {
        #[command(flatten)]
        queue: QueueArguments,
        /// List at most this many
        #[arg(long, value_name = "N", default_value_t = 20)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
        limit: u32,
    },
    /// Move failed messages back to the subscriber's queue, and to no other
    #[command(after_help = "Example:\n  dispatcherd failed redrive shop.billing.subscribe")]
    Redrive {
        #[command(flatten)]
        queue: QueueArguments,
        /// Move only the message with this id, instead of all; may be repeated
        #[arg(long, value_name = "ID")]
        id: Vec<String>,
    },
    /// Delete all failed messages for good
    #[command(after_help = "Example:\n  dispatcherd failed purge shop.billing.subscribe --yes")]
    Purge {
        #[command(flatten)]
        queue: QueueArguments,
        /// Really delete them; without this, the command only says how many it would delete
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub(crate) struct QueueArguments {
    /// The subscriber's queue, such as shop.billing.subscribe, or its failure queue
    #[arg(value_name = "QUEUE", value_parser = amqp_name)]
    pub(super) name: String,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
}
