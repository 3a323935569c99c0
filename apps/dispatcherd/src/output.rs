//! What the commands share: wording, and where a report goes.

use std::io::Write;

use dispatcher::{Fault, Feed};
use dispatcher_daemon::{Signals, report};

/// Such as `1 commit` or `2 commits`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn of_feed(name: &str, fault: &Fault) -> Fault {
    fault.clone().with_context(format_args!("feed {name:?}"))
}

/// Prints the report of a command that publishes, where it cannot be taken for a message.
pub(crate) fn print_report(feed: &Feed, text: &str) -> Result<(), Fault> {
    if !feed.uses_stdout() {
        return report::print(text);
    }
    let _ = std::io::stderr().write_all(text.as_bytes());
    Ok(())
}

/// Waits for a signal that stops the command, and gives the error that the command then ends with.
pub(crate) async fn interruption() -> Fault {
    match Signals::listen() {
        Ok(mut signals) => Fault::fatal(format!("stopped by {}", signals.stop_requested().await)),
        Err(fault) => fault,
    }
}
