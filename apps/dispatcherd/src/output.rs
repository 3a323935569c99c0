//! What the commands share: wording, names, and where a report goes.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use dispatcher::{Fault, Feed};
use dispatcher_daemon::{Signals, report};

/// Such as `1 commit` or `2 commits`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A message's body for a report, under the name `body` if it is text, and otherwise `body_base64`.
pub(crate) fn body_field(body: &[u8]) -> (&'static str, String) {
    match str::from_utf8(body) {
        Ok(text) => ("body", text.to_owned()),
        Err(_) => ("body_base64", BASE64_STANDARD.encode(body)),
    }
}

/// Parses the name of a queue or an exchange.
pub(crate) fn amqp_name(text: &str) -> Result<String, &'static str> {
    if (1..=255).contains(&text.len()) { Ok(text.to_owned()) } else { Err("use 1 to 255 bytes") }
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
