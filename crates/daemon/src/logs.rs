//! Logs on standard error, one line an event.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::text::{mask_words, one_line};
use crate::{Config, Error, stderr};

/// The value of `log.format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One JSON object a line.
    Json,
}

impl LogFormat {
    /// Reads `log.format`, which the program's keys must include.
    pub fn of(config: &Config) -> Result<Self, Error> {
        let choices = [("text", Self::Text), ("json", Self::Json)];
        Ok(config.section("log").choice("format", &choices)?.unwrap_or(Self::Text))
    }
}

/// Starts logging at `level`, or as `RUST_LOG` says.
pub fn start_logs(format: LogFormat, level: tracing::Level) {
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
        LogFormat::Text => logs.with_target(false).try_init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
    JSON.store(started.is_ok() && format == LogFormat::Json, Ordering::Relaxed);
    if let Some(error) = refused {
        tracing::warn!("RUST_LOG is ignored: {error}");
    }
}

static JSON: AtomicBool = AtomicBool::new(false);

/// Shows the error that ends the program, without breaking a stream of JSON lines.
pub(crate) fn report(error: &Error) {
    if JSON.load(Ordering::Relaxed) && tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!(fix = error.fix(), "{}", error.message());
    } else {
        stderr::write(format!("error: {error}\n"));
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
        let text = String::from_utf8_lossy(&self.0);
        stderr::write(one_line(&mask_words(text.trim_end_matches('\n'))) + "\n");
    }
}
