//! What `dispatcherd` and `queryd` share: config layers, logs, health, metrics, signals and exit
//! codes. It serves those two programs alone, which pin its exact version: any release may
//! change its API.
//!
//! ```no_run
//! use std::process::ExitCode;
//! use std::time::Duration;
//!
//! use dispatcher_daemon::{Key, Layers, Signals};
//!
//! fn main() -> ExitCode {
//!     dispatcher_daemon::run(async {
//!         let mut signals = Signals::listen()?;
//!         let config = Layers::new("TICKERD", [Key::new("tick.every").default("1s")])
//!             .files(&["tickerd.toml".into()])?
//!             .variables()?
//!             .finish();
//!         let every: Duration = config.section("tick").require("every")?;
//!         println!("ticking every {every:?}");
//!         signals.stop_requested().await;
//!         Ok(())
//!     })
//! }
//! ```

mod config;
mod error;
mod http;
mod logs;
mod metrics;
mod process;
pub mod report;
mod servers;
mod stderr;
mod text;

pub use config::{Config, FromConfig, Key, Layers, Origin, Row, Secret, Section, Size};
pub use error::Error;
pub use http::{Http, Listen, not_ready};
pub use logs::{LogFormat, start_logs};
pub use metrics::FeedMetrics;
pub use process::{Signals, parse_arguments, refuse_split_list, run};
pub use prometheus_client;
pub use servers::server_keys;
pub use text::{mask, one_line};
