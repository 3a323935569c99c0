//! The driver's errors, shortened to one line.

use mongodb::error::{Error, ErrorKind, WriteFailure};

use crate::tls;

const MAX_CAUSE_CHARS: usize = 400;

/// The code and the text of the server's own error, if it sent one.
pub(crate) fn server_error(error: &Error) -> Option<(i32, &str)> {
    match error.kind.as_ref() {
        ErrorKind::Command(error) => Some((error.code, &error.message)),
        ErrorKind::Write(WriteFailure::WriteError(error)) => Some((error.code, &error.message)),
        ErrorKind::Write(WriteFailure::WriteConcernError(error)) => {
            Some((error.code, &error.message))
        }
        ErrorKind::InsertMany(errors) => match errors.write_errors.iter().flatten().next() {
            Some(error) => Some((error.code, &error.message)),
            None => errors.write_concern_error.as_ref().map(|e| (e.code, e.message.as_str())),
        },
        _ => None,
    }
}

/// Describes an error in one short line.
pub(crate) fn cause(error: &Error) -> String {
    let text = match (server_error(error), error.kind.as_ref()) {
        (Some((code, message)), _) => return format!("{} (code {code})", clip(message)),
        (None, ErrorKind::ServerSelection { message, .. }) => summarize_topology(message),
        (None, ErrorKind::InvalidArgument { message, .. }) => message.clone(),
        (None, kind @ ErrorKind::InvalidTlsConfig { .. }) => kind.to_string(),
        (None, kind) => {
            tls::in_words(without_driver_details(&kind.to_string()).replace("Kind: ", ""))
        }
    };
    clip(&text)
}

pub(crate) fn clip(text: &str) -> String {
    let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut clipped: String = chars.by_ref().take(MAX_CAUSE_CHARS).collect();
    if chars.next().is_some() {
        clipped.push('…');
    }
    clipped
}

fn without_driver_details(text: &str) -> &str {
    text.split_once(", labels: ").map_or(text, |(cause, _)| cause)
}

/// The driver offers each server's state only inside the text of its error.
fn summarize_topology(message: &str) -> String {
    let servers: Vec<String> = message.split("{ Address: ").skip(1).map(summarize_server).collect();
    if !servers.is_empty() {
        format!("no MongoDB primary is reachable ({})", servers.join("; "))
    } else if message.contains("Topology: ") {
        "no MongoDB server is left to try: check replicaSet in the URI, and that the server is a \
         member of that replica set"
            .into()
    } else {
        message.into()
    }
}

fn summarize_server(text: &str) -> String {
    let field = |text: &'_ str| text.split([',', ' ']).next().unwrap_or_default().to_owned();
    let state = match (text.split_once("Error: Kind: "), text.split_once("Type: ")) {
        (Some((_, error)), _) => {
            tls::in_words(without_driver_details(error).replace("I/O error: ", ""))
        }
        (None, Some((_, kind))) => match field(kind).as_str() {
            "Unknown" => "no answer".into(),
            "RsGhost" => "its replica set is not initiated; run rs.initiate()".into(),
            other => other.trim_start_matches("Rs").to_lowercase(),
        },
        (None, None) => "no answer".into(),
    };
    format!("{}: {state}", field(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topology_dump_shrinks_to_each_servers_state() {
        let dump = "Server selection timeout: No available servers. Topology: { Type: Unknown, \
            Servers: [ { Address: a:1, Type: Unknown, Error: Kind: I/O error: Connection refused \
            (os error 111), labels: {}, source: None, server response: None }, \
            { Address: b:2, Type: RsSecondary, Average RTT: 1ms } ] }";
        assert_eq!(
            summarize_topology(dump),
            "no MongoDB primary is reachable (a:1: Connection refused (os error 111); b:2: secondary)"
        );
    }
}
