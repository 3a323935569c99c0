//! Logs on standard error, one line an event. A reader that stops holds up no feed.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use dispatcher_config::{Config, Keys};
use dispatcher_core::Fault;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::text::{mask_words, one_line};

/// Lines beyond these are dropped and counted.
const MAX_QUEUED_LINES: usize = 8192;

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
/// How many dropped lines have been reported.
static REPORTED: AtomicUsize = AtomicUsize::new(0);
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// The keys of `[log]`.
#[derive(Debug, Deserialize)]
pub struct LogConfig {
    #[serde(default)]
    format: Format,
}

impl Keys for LogConfig {
    const DEFAULTS: &[(&str, &str)] = &[("format", "text")];
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "format",
        "The format of the log on standard error. The variable RUST_LOG sets its level.",
    )];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Text,
    Json,
}

/// Starts logging at `level`, or as `RUST_LOG` says.
pub fn start_logs(config: &Config, level: tracing::Level) -> Result<(), Fault> {
    let LogConfig { format } = config.section("log").read()?;
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let builder = EnvFilter::builder().with_default_directive(LevelFilter::from(level).into());
    let (filter, refused) = match builder.parse(wanted.trim()) {
        Ok(filter) => (filter, None),
        Err(error) => (builder.parse_lossy(""), Some(error)),
    };
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(Line::default);
    let started = match format {
        Format::Text => logs.with_target(false).try_init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
    IS_JSON.store(started.is_ok() && format == Format::Json, Ordering::Relaxed);
    if let Some(error) = refused {
        tracing::warn!("RUST_LOG is ignored: {error}");
    }
    Ok(())
}

/// Starts the thread that writes the lines.
pub(crate) fn start_writer() -> WorkerGuard {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES);
    let (queue, guard) = builder.finish(Stderr);
    QUEUE.get_or_init(|| queue);
    guard
}

/// Waits for the queued lines to be written, unless their reader has stopped. The guard would then
/// complain on standard output, where messages may go.
pub(crate) fn flush(writer: WorkerGuard) {
    if dropped_lines() > REPORTED.load(Ordering::Relaxed) {
        std::mem::forget(writer);
    }
}

fn dropped_lines() -> usize {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines())
}

/// Shows the error that ends the program, without breaking a stream of JSON lines.
pub(crate) fn report(fault: &Fault) {
    if IS_JSON.load(Ordering::Relaxed) && tracing::enabled!(tracing::Level::ERROR) {
        return tracing::error!(fix = fault.fix(), "{fault}");
    }
    let fix = fault.fix().map(|fix| format!("  fix: {}\n", one_line(fix))).unwrap_or_default();
    enqueue(&format!("error: {}{fix}", clean(fault.message())));
}

fn clean(text: &str) -> String {
    one_line(&mask_words(text.trim_end_matches('\n'))) + "\n"
}

fn enqueue(lines: &str) {
    if let Some(queue) = QUEUE.get() {
        // A full queue counts the line as dropped, and returns no error.
        let _ = queue.clone().write(lines.as_bytes());
    }
}

/// Collects one event and cleans it as a whole, so that no call site in any crate has to.
#[derive(Default)]
struct Line(Vec<u8>);

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        enqueue(&clean(&String::from_utf8_lossy(&self.0)));
    }
}

/// The queue's output. It is flushed whenever the queue is empty, and then reports dropped lines.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stderr().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let total = dropped_lines();
        let dropped = total - REPORTED.swap(total, Ordering::Relaxed);
        if dropped > 0 {
            tracing::warn!(
                dropped,
                "log lines were dropped, because the program that reads standard error was too \
                 slow"
            );
        }
        Ok(())
    }
}
