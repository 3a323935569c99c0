//! The command line. Its doc comments are the help text.

use std::path::PathBuf;

use bson::{Bson, Document};
use clap::{Args, Parser, Subcommand};

/// Pushes a MongoDB query's results to clients over RabbitMQ whenever they change
///
/// With no command, queryd runs the server, until SIGTERM or SIGINT.
#[derive(Parser)]
#[command(name = "queryd", version, args_override_self = true)]
#[command(after_help = "\
Examples:
  queryd --mongodb-uri mongodb://localhost --rabbitmq-uri amqp://localhost --allow 'shop.*'
  queryd watch shop.orders '{\"status\":\"open\"}' --rabbitmq-uri amqp://localhost
  queryd list --config queryd.toml

A variable named QUERYD_SECTION__KEY sets any config key, as in QUERYD_LIMITS__MAX_QUERIES=500.
If a key is set in several places, the first of these wins: a flag, a QUERYD_SECTION__KEY variable,
MONGODB_URI or RABBITMQ_URI, a config file. RUST_LOG filters the log, as in RUST_LOG=debug.

Exit status: 0 after a clean stop, 1 after a failure, 2 for bad usage or config.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) flags: Flags,
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub(crate) struct Flags {
    /// A TOML config file, or a folder of them; if repeated, later files win [env: QUERYD_CONFIG]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) config: Vec<PathBuf>,
    /// The MongoDB replica set or sharded cluster to query [env: MONGODB_URI]
    #[arg(long, global = true, value_name = "URI")]
    pub(crate) mongodb_uri: Option<String>,
    /// The RabbitMQ broker that carries clients' queries and their results [env: RABBITMQ_URI]
    #[arg(long, global = true, value_name = "URI")]
    pub(crate) rabbitmq_uri: Option<String>,
    /// A database.collection that clients may query, such as shop.orders or 'shop.*'; may be
    /// repeated
    #[arg(long, global = true, value_name = "NAMESPACE")]
    pub(crate) allow: Vec<String>,
    /// Serve /healthz, /readyz and /metrics on this address, such as 127.0.0.1:9465
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub(crate) http_listen: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print a query's result as a line of JSON whenever it changes; needs RabbitMQ and a running
    /// queryd
    #[command(after_help = "\
Example:
  queryd watch shop.orders '{\"status\":\"open\"}' --sort '{\"total\":-1}' --limit 10")]
    Watch(Box<Watch>),
    /// List the registered queries, with their runs and the size of their results; connects only to MongoDB
    #[command(after_help = "Example:\n  queryd list --config queryd.toml --json")]
    List {
        /// Report in JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove every query with this name, whoever registered it; connects only to MongoDB
    #[command(after_help = "Example:\n  queryd remove open-orders --config queryd.toml")]
    Remove {
        /// The name, as `queryd list` shows it
        name: String,
    },
    /// Test the config, the servers, the privileges and the registry, and change nothing
    #[command(after_help = "Example:\n  queryd check --config queryd.toml")]
    Check {
        /// Report in JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the merged config and each value's origin, with secrets masked
    #[command(after_help = "Example:\n  queryd config --config /etc/queryd")]
    Config {
        /// Report in JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the config's JSON Schema, with which editors complete and verify a config file
    #[command(after_help = "Example:\n  queryd schema > queryd.schema.json")]
    Schema,
    /// Print the man page, in roff
    #[command(after_help = "Example:\n  queryd man | man -l -")]
    Man,
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  queryd completions bash > /etc/bash_completion.d/queryd")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Watch {
    /// The collection, as database.collection
    #[arg(value_parser = namespace)]
    pub(crate) namespace: (String, String),
    /// A MongoDB filter in Extended JSON, such as '{"status":"open"}'
    #[arg(default_value = "{}", value_parser = document)]
    pub(crate) filter: Document,
    /// The fields to show, such as '{"total":1}'
    #[arg(long, value_name = "JSON", value_parser = document)]
    pub(crate) projection: Option<Document>,
    /// The order, such as '{"total":-1}'
    #[arg(long, value_name = "JSON", value_parser = document)]
    pub(crate) sort: Option<Document>,
    /// The most documents to show
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<u32>,
    /// Print the number of documents in place of the documents
    #[arg(long, conflicts_with_all = ["projection", "sort", "limit"])]
    pub(crate) count: bool,
    /// Count the documents for each value of this field
    #[arg(long, value_name = "FIELD", conflicts_with_all = ["projection", "sort", "limit"])]
    pub(crate) group_by: Option<String>,
}

fn namespace(text: &str) -> Result<(String, String), &'static str> {
    let (database, collection) = text.split_once('.').ok_or("write database.collection")?;
    Ok((database.into(), collection.into()))
}

fn document(text: &str) -> Result<Document, String> {
    let json: serde_json::Value = serde_json::from_str(text)
        .map_err(|error| format!("it is not JSON, whose keys need double quotes: {error}"))?;
    match Bson::try_from(json).map_err(|error| format!("it is not Extended JSON: {error}"))? {
        Bson::Document(document) => Ok(document),
        _ => Err("it must be an object".into()),
    }
}
