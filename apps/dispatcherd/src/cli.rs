//! The command line. Its doc comments are the help text.
// Help text, where `[env: NAME]` is no link.
#![allow(rustdoc::broken_intra_doc_links)]

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::{Args, Parser, Subcommand};
use dispatcher::Start;
use dispatcher::config::{Flag, parse_start};

use crate::failed::Failed;
use crate::replay::Replay;
use crate::trace::TraceArguments;

/// The release and its Cargo features.
pub(crate) static VERSION: LazyLock<String> = LazyLock::new(|| {
    format!("{} (features: {})", env!("CARGO_PKG_VERSION"), dispatcher::features().join(", "))
});

/// Publishes new data from MongoDB to RabbitMQ
///
/// dispatcherd publishes an outbox, the commits of a tapeworm event store, or the changes to any
/// collection. A feed reads one collection, publishes to one exchange, and saves its position in a checkpoint.
/// With no command, dispatcherd runs its feeds until SIGTERM or SIGINT, and reloads its config on SIGHUP.
#[derive(Parser)]
#[command(name = "dispatcherd", version = VERSION.as_str(), args_override_self = true)]
#[command(after_help = "\
Examples:
  dispatcherd --mongodb-uri mongodb://localhost --rabbitmq-uri amqp://localhost \\
      --database shop --collection tw_master_commits --exchange tw.commits.exchange
  dispatcherd --config /etc/dispatcherd --http-listen 127.0.0.1:9464
  dispatcherd check --config dispatcher.toml

A setting is taken from the first of these that has it: a flag; a variable DISPATCHERD_SECTION__KEY,
such as DISPATCHERD_FEED__ORDERING for the key feed.ordering; the variable shown beside the flag;
a config file. RUST_LOG filters the log, as in RUST_LOG=debug.

Exit status: 0 after a clean stop or a passed check, 1 after a failure, 2 for bad usage or config.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) flags: Flags,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Settings")]
pub(crate) struct Flags {
    /// A TOML config file, or a folder of them; may be repeated, and later files override earlier ones [env: DISPATCHERD_CONFIG]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) config: Vec<PathBuf>,
    /// Use only this feed, given by its name, by a pattern with *, or by a discovered database; may be repeated
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) feed: Vec<String>,
    /// The MongoDB replica set or sharded cluster to read, such as mongodb://localhost [env: MONGODB_URI]
    #[arg(long, global = true, value_name = "URI")]
    mongodb_uri: Option<String>,
    /// The RabbitMQ broker to publish to, such as amqp://localhost [env: RABBITMQ_URI]
    #[arg(long, global = true, value_name = "URI")]
    rabbitmq_uri: Option<String>,
    /// The database to read [env: DATABASE]
    #[arg(long, global = true, value_name = "NAME")]
    database: Option<String>,
    /// The collection to read; for an event store, its collection of commits [env: COLLECTION]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) collection: Option<String>,
    /// The exchange to publish to; it is created if it is missing [env: EXCHANGE]
    #[arg(long, global = true, value_name = "NAME")]
    exchange: Option<String>,
    /// How to follow MongoDB's writes: changeStream (the default) or oplog [env: WATCH_MODE]
    #[arg(long, global = true, value_name = "MODE")]
    watch_mode: Option<String>,
    /// The collection that holds the checkpoints; tw_dispatcher_state by default [env: RESUME_COLLECTION]
    #[arg(long, global = true, value_name = "NAME")]
    resume_collection: Option<String>,
    /// Send this value in the header `tenant` of every message [env: TENANT]
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
    /// The _id of the feed's checkpoint document; dispatcher_resume by default [env: CHECKPOINT_KEY]
    #[arg(long, global = true, value_name = "KEY")]
    checkpoint_key: Option<String>,
    /// When taking over from the Node tool (tapeworm_dispatcher_mdb_rmq), the feed id that it ran with; default-source by default [env: FEED_ID]
    #[arg(long, global = true, value_name = "TEXT")]
    feed_id: Option<String>,
    /// Whether to resume from a checkpoint of the Node tool that does not say which feed it belongs to [env: ADOPT_LEGACY_CHECKPOINT]
    #[arg(long, global = true, value_name = "true|false")]
    adopt_legacy_checkpoint: Option<String>,
    /// Where a feed with no checkpoint begins: now, beginning, or a time such as 2025-03-01T12:00:00Z
    #[arg(long, global = true, value_name = "WHERE")]
    start: Option<String>,
    /// Serve /healthz, /readyz and /metrics on this address, such as 127.0.0.1:9464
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

Without --collection it looks for the database's event store or outbox. It changes nothing on the
servers, and leaves a URI that has a password out of the file.")]
    Init {
        /// The file to write, which must not exist
        #[arg(long, value_name = "FILE", default_value = "dispatcher.toml")]
        output: PathBuf,
    },
    /// Test the config, the servers and the privileges, and change nothing
    #[command(after_help = "Example:\n  dispatcherd check --config dispatcher.toml")]
    Check(Format),
    /// Print every setting and where its value came from, with secrets masked
    #[command(after_help = "Example:\n  dispatcherd config --config /etc/dispatcherd")]
    Config(Format),
    /// Show which instance runs each feed, its position and its lag; works while the daemon is stopped
    #[command(after_help = "Example:\n  dispatcherd status --config dispatcher.toml --json")]
    Status {
        /// Show each feed's owner, phase, rate, lag and last error every 2 s, the worst first
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Stop feeds cleanly on whichever instance runs them, until they are resumed
    #[command(after_help = "Examples:\n  dispatcherd pause acme\n  dispatcherd pause 'tenants/*'")]
    Pause(Chosen),
    /// Let paused feeds run again
    #[command(after_help = "Example:\n  dispatcherd resume acme")]
    Resume(Chosen),
    /// Have the running instances start halted feeds again
    #[command(after_help = "Example:\n  dispatcherd retry acme")]
    Retry(Chosen),
    /// Publish stored commits or outbox documents again, each stream in order, without moving the checkpoint
    #[command(after_help = "\
Examples:
  dispatcherd replay --feed acme --to-queue projections.rebuild
  dispatcherd replay --since 2025-03-01T00:00:00Z --stream order-42
  dispatcherd replay --stream order-42 --sequence 5..9 --dry-run
  dispatcherd replay --to-queue projections.rebuild --rate 500 --job rebuild")]
    Replay(Replay),
    /// Show whether a commit or an outbox document is stored, whether the checkpoint has passed it, and its messages
    #[command(after_help = "\
Example:
  dispatcherd trace 0b9d3c1e-7a52-4f0e-9c1b-5d6f2a8e4b77 --config dispatcher.toml

Without --feed it searches every feed. It changes nothing, and needs no broker. The exit status is 0
only if the checkpoint has passed the commit, and the commit is neither in quarantine nor poison.")]
    Trace(TraceArguments),
    /// Ask a feed of changes to send the documents that exist, between its live changes
    #[command(after_help = "\
Examples:
  dispatcherd snapshot --config dispatcher.toml
  dispatcherd snapshot --feed shop --collection orders

Here --collection chooses among the collections that the feed watches. Without it, all are sent.")]
    Snapshot(Format),
    /// Show or move a feed's checkpoint, the saved position that it resumes from
    #[command(subcommand)]
    #[command(after_help = "Example:\n  dispatcherd checkpoint show --feed acme")]
    Checkpoint(Checkpoint),
    /// List, publish or drop the commits or documents that a feed set aside because it could not publish them
    #[command(subcommand)]
    #[command(after_help = "Example:\n  dispatcherd quarantine list --feed acme")]
    Quarantine(Quarantine),
    /// List, redrive or purge the messages that a subscriber of the bus could not handle; needs only the broker's address
    #[command(subcommand)]
    #[command(after_help = "Example:\n  dispatcherd failed list shop.billing.subscribe")]
    Failed(Failed),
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
    /// Print the report as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Chosen {
    /// A feed's name, a pattern with *, or a discovered database; needed if there are several feeds
    #[arg(value_name = "FEED")]
    pub(crate) feeds: Vec<String>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Subcommand)]
pub(crate) enum Checkpoint {
    /// Print the stored checkpoint
    #[command(after_help = "Example:\n  dispatcherd checkpoint show --json")]
    Show(Format),
    /// Move the checkpoint and print the old one; pause or stop the feed first
    #[command(after_help = "\
Examples:
  dispatcherd checkpoint reset --feed acme --to beginning
  dispatcherd checkpoint reset --to 2025-03-01T00:00:00Z")]
    Reset {
        /// Where the feed resumes: now (skips what is undelivered), beginning, or a time such as 2025-03-01T12:00:00Z
        #[arg(long, value_name = "WHERE", value_parser = parse_start)]
        to: Start,
        /// Replace the checkpoint even if it belongs to a feed of another collection
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Move checkpoints from the database of [state] back to their feeds' own databases; stop the feeds first
    #[command(after_help = "Example:\n  dispatcherd checkpoint move-back --config dispatcher.toml")]
    MoveBack(Format),
}

#[derive(Subcommand)]
pub(crate) enum Quarantine {
    /// List the quarantined commits or documents, oldest first
    #[command(after_help = "Example:\n  dispatcherd quarantine list --limit 20")]
    List {
        /// List at most this many for each feed
        #[arg(long, default_value_t = 1000, value_name = "N")]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Try again to publish what is quarantined; it arrives after later messages of its stream or key
    #[command(after_help = "Example:\n  dispatcherd quarantine redrive --feed acme --all")]
    Redrive {
        /// An id or a key from `quarantine list`
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        id: Option<String>,
        /// Publish all that is in the feed's quarantine
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Take a commit or a document out of quarantine without publishing it
    #[command(after_help = "Example:\n  dispatcherd quarantine drop --feed acme commit-17")]
    Drop {
        /// An id or a key from `quarantine list`
        id: String,
        #[command(flatten)]
        format: Format,
    },
}
