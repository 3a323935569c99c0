//! What `dispatcherd` and `queryd` share: logs, health, metrics, signals, reports and exit codes.
//! It serves those two programs alone, which pin its exact version: any release may change its API.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     dispatcher_daemon::run(async {
//!         let signal = dispatcher_daemon::Signals::listen()?.stop_requested().await;
//!         dispatcher_daemon::report::print(&format!("stopped by {signal}\n"))
//!     })
//! }
//! ```

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
mod http;
mod logs;
mod man;
mod metrics;
mod open_files;
mod process;
pub mod report;
mod signals;
mod text;

pub use http::{Http, HttpConfig, not_ready};
pub use logs::{LogConfig, start_logs};
pub use man::man_page;
pub use metrics::FeedMetrics;
pub use open_files::raise_open_files_limit;
pub use process::{parse_arguments, refuse_split_list, run};
pub use prometheus_client;
pub use signals::{ReloadSignal, Signals};
pub use text::{mask_words, one_line};
