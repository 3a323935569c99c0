//! The command line. Its doc comments are the help text.
// Help text, where `[env: NAME]` is no link.
#![allow(rustdoc::broken_intra_doc_links)]

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::{Args, Parser, Subcommand};
use dispatcher::Start;
use dispatcher::bson::DateTime;
use dispatcher::config::{Flag, parse_start, parse_time};

/// The release and its Cargo features.
pub(crate) static VERSION: LazyLock<String> = LazyLock::new(|| {
    format!("{} (features: {})", env!("CARGO_PKG_VERSION"), dispatcher::features().join(", "))
});

/// Publishes a tapeworm event store's commits from MongoDB to RabbitMQ. With no command it runs
/// the feeds until SIGTERM or SIGINT.
#[derive(Parser)]
#[command(name = "dispatcherd", version = VERSION.as_str(), args_override_self = true)]
#[command(after_help = "\
Examples:
  dispatcherd --mongodb-uri mongodb://localhost --rabbitmq-uri amqp://localhost \\
      --database shop --collection tw_master_commits --exchange tw.commits.exchange
  dispatcherd --config /etc/dispatcherd --http-listen 127.0.0.1:9464
  dispatcherd check --config dispatcher.toml

A flag wins over DISPATCHERD_SECTION__KEY, which sets any config key; that wins over the variables
above, and those over files. RUST_LOG filters the log.

Exit status: 0 after a clean stop or a passed check, 1 after a failure, 2 for bad usage or config.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) flags: Flags,
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub(crate) struct Flags {
    /// A TOML file, or a folder of them; later ones win [env: DISPATCHERD_CONFIG]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) config: Vec<PathBuf>,
    /// Only this feed of the config; may be repeated
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) feed: Vec<String>,
    /// The replica set or sharded cluster to read [env: MONGODB_URI]
    #[arg(long, global = true, value_name = "URI")]
    mongodb_uri: Option<String>,
    /// The broker to publish to [env: RABBITMQ_URI]
    #[arg(long, global = true, value_name = "URI")]
    rabbitmq_uri: Option<String>,
    /// The event store's database [env: DATABASE]
    #[arg(long, global = true, value_name = "NAME")]
    database: Option<String>,
    /// The collection of commits [env: COLLECTION]
    #[arg(long, global = true, value_name = "NAME")]
    collection: Option<String>,
    /// The exchange, declared if it is missing [env: EXCHANGE]
    #[arg(long, global = true, value_name = "NAME")]
    exchange: Option<String>,
    /// changeStream (the default) or oplog [env: WATCH_MODE]
    #[arg(long, global = true, value_name = "MODE")]
    watch_mode: Option<String>,
    /// Where checkpoints are kept; tw_dispatcher_state by default [env: RESUME_COLLECTION]
    #[arg(long, global = true, value_name = "NAME")]
    resume_collection: Option<String>,
    /// The value of the header `tenant` [env: TENANT]
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
    /// The checkpoint's _id; dispatcher_resume by default [env: CHECKPOINT_KEY]
    #[arg(long, global = true, value_name = "KEY")]
    checkpoint_key: Option<String>,
    /// The source's label in the Node tool's checkpoint; default-source by default [env: FEED_ID]
    #[arg(long, global = true, value_name = "TEXT")]
    feed_id: Option<String>,
    /// Whether to go on from a checkpoint of the Node tool that names no feed [env: ADOPT_LEGACY_CHECKPOINT]
    #[arg(long, global = true, value_name = "true|false")]
    adopt_legacy_checkpoint: Option<String>,
    /// Where a feed with no checkpoint begins: now, beginning or an RFC 3339 time
    #[arg(long, global = true, value_name = "WHERE")]
    start: Option<String>,
    /// Serve /healthz, /readyz and /metrics here, such as 127.0.0.1:9464
    #[arg(long, global = true, value_name = "HOST:PORT")]
    http_listen: Option<String>,
}

impl Flags {
    /// The flags that set config keys, with the variables that do the same.
    pub(crate) fn keys(&self) -> Vec<Flag> {
        let flags = [
            ("--mongodb-uri", Some("MONGODB_URI"), "mongodb.uri", &self.mongodb_uri),
            ("--rabbitmq-uri", Some("RABBITMQ_URI"), "rabbitmq.uri", &self.rabbitmq_uri),
            ("--database", Some("DATABASE"), "feed.database", &self.database),
            ("--collection", Some("COLLECTION"), "feed.collection", &self.collection),
            ("--exchange", Some("EXCHANGE"), "feed.exchange", &self.exchange),
            ("--watch-mode", Some("WATCH_MODE"), "feed.watch_mode", &self.watch_mode),
            (
                "--resume-collection",
                Some("RESUME_COLLECTION"),
                "feed.resume_collection",
                &self.resume_collection,
            ),
            ("--tenant", Some("TENANT"), "feed.tenant", &self.tenant),
            (
                "--checkpoint-key",
                Some("CHECKPOINT_KEY"),
                "feed.checkpoint_key",
                &self.checkpoint_key,
            ),
            ("--feed-id", Some("FEED_ID"), "feed.feed_id", &self.feed_id),
            (
                "--adopt-legacy-checkpoint",
                Some("ADOPT_LEGACY_CHECKPOINT"),
                "feed.adopt_legacy_checkpoint",
                &self.adopt_legacy_checkpoint,
            ),
            ("--start", None, "feed.start", &self.start),
            ("--http-listen", None, "http.listen", &self.http_listen),
        ];
        flags
            .map(|(name, variable, key, value)| Flag { name, variable, key, value: value.clone() })
            .into()
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Look at the collection and the broker, and write a commented config file for them
    #[command(after_help = "\
Example:
  dispatcherd init --mongodb-uri mongodb://localhost --rabbitmq-uri amqp://localhost --database shop

Without --collection it looks for the database's event store. It changes nothing on the servers,
and leaves a URI that has a password out of the file.")]
    Init {
        /// The file to write, which must not exist
        #[arg(long, value_name = "FILE", default_value = "dispatcher.toml")]
        output: PathBuf,
    },
    /// Test the config, the servers and the privileges, and change nothing
    #[command(after_help = "Example:\n  dispatcherd check --config dispatcher.toml")]
    Check(Format),
    /// Print the merged config and each value's origin, with secrets masked
    #[command(after_help = "Example:\n  dispatcherd config --config /etc/dispatcherd")]
    Config(Format),
    /// Show each feed's owner, position and lag; works with the daemon down
    #[command(after_help = "Example:\n  dispatcherd status --config dispatcher.toml --json")]
    Status(Format),
    /// Publish stored commits again, in stream order, leaving the checkpoint alone
    #[command(after_help = "\
Examples:
  dispatcherd replay --feed acme --to-queue projections.rebuild
  dispatcherd replay --since 2025-03-01T00:00:00Z --stream order-42")]
    Replay(Replay),
    /// Show or move a feed's checkpoint
    #[command(subcommand)]
    #[command(after_help = "Example:\n  dispatcherd checkpoint show --feed acme")]
    Checkpoint(Checkpoint),
    /// List, publish or drop the commits that a feed set aside
    #[command(subcommand)]
    #[command(after_help = "Example:\n  dispatcherd quarantine list --feed acme")]
    Quarantine(Quarantine),
    /// Print the config's JSON Schema, with which editors complete and verify a config file
    #[command(after_help = "Example:\n  dispatcherd schema > dispatcher.schema.json")]
    Schema,
    /// Print the man page, in roff
    #[command(after_help = "Example:\n  dispatcherd man | man -l -")]
    Man,
    /// Print a completion script for a shell
    #[command(after_help = "\
Example:
  dispatcherd completions bash > /etc/bash_completion.d/dispatcherd")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Format {
    /// Report in JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Replay {
    /// Only commits made at or after this RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) since: Option<DateTime>,
    /// Only commits made up to this RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) until: Option<DateTime>,
    /// Only this stream
    #[arg(long, value_name = "ID")]
    pub(crate) stream: Option<String>,
    /// Publish to this existing exchange, not the feed's
    #[arg(long, value_name = "NAME", value_parser = amqp_name, conflicts_with = "to_queue")]
    pub(crate) to_exchange: Option<String>,
    /// Publish straight to this existing queue, so that no other consumer sees the commits
    #[arg(long, value_name = "NAME", value_parser = amqp_name)]
    pub(crate) to_queue: Option<String>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Subcommand)]
pub(crate) enum Checkpoint {
    /// Print the stored checkpoint
    #[command(after_help = "Example:\n  dispatcherd checkpoint show --json")]
    Show(Format),
    /// Move the checkpoint and print the old one; refused while the feed runs
    #[command(after_help = "\
Examples:
  dispatcherd checkpoint reset --feed acme --to beginning
  dispatcherd checkpoint reset --to 2025-03-01T00:00:00Z")]
    Reset {
        /// now (skips what is undelivered), beginning, or an RFC 3339 time
        #[arg(long, value_name = "WHERE", value_parser = parse_start)]
        to: Start,
        /// Replace the checkpoint even if it is another collection's
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Subcommand)]
pub(crate) enum Quarantine {
    /// List the quarantined commits, oldest first
    #[command(after_help = "Example:\n  dispatcherd quarantine list --limit 20")]
    List {
        /// The most to list for each feed
        #[arg(long, default_value_t = 1000, value_name = "N")]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Publish quarantined commits now, out of their streams' order
    #[command(after_help = "Example:\n  dispatcherd quarantine redrive --feed acme --all")]
    Redrive {
        /// A commit id, or a key from `quarantine list`
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        id: Option<String>,
        /// Every quarantined commit of the feed
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Take a commit out of quarantine without publishing it
    #[command(after_help = "Example:\n  dispatcherd quarantine drop --feed acme commit-17")]
    Drop {
        /// A commit id, or a key from `quarantine list`
        id: String,
        #[command(flatten)]
        format: Format,
    },
}

fn amqp_name(text: &str) -> Result<String, &'static str> {
    if (1..=255).contains(&text.len()) { Ok(text.to_owned()) } else { Err("use 1 to 255 bytes") }
}
