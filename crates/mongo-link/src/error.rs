//! The driver's errors, shortened and classified.

use std::time::Duration;

use dispatcher_core::{Fault, FaultClass};
use mongodb::error::{Error, ErrorKind, WriteFailure};

pub(crate) const UNAUTHORIZED: i32 = 13;
const AUTHENTICATION_FAILED: i32 = 18;
const ILLEGAL_OPERATION: i32 = 20;
const INVALID_NAMESPACE: i32 = 73;
const DOCUMENT_VALIDATION_FAILURE: i32 = 121;
const NOT_A_REPLICA_SET: [i32; 3] = [76, 123, 40573];
/// Not authorized, no such command, not supported, and Atlas's refusal.
const REFUSALS: [i32; 4] = [UNAUTHORIZED, 59, 115, 8000];
const MAX_CAUSE_CHARS: usize = 400;

/// A failed call. As a [`Fault`] it is transient unless only an operator can mend it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct LinkError {
    action: String,
    cause: String,
    code: Option<i32>,
    class: FaultClass,
    fix: Option<String>,
    blames_credentials: bool,
}

impl LinkError {
    /// Classifies an error that the driver gave while trying to do `action`.
    pub fn new(action: &str, error: &Error) -> Self {
        Self::classify(action, error, false)
    }

    /// The server's error code, where it sent one.
    pub fn code(&self) -> Option<i32> {
        self.code
    }

    /// Whether the server will not run this command for this user.
    pub fn is_refusal(&self) -> bool {
        self.code.is_some_and(|code| REFUSALS.contains(&code)) && !self.blames_credentials
    }

    /// What went wrong, without the action.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// Replaces the advice on what the operator should do.
    #[must_use]
    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// If the user lacks a privilege, advises granting `privileges`, such as
    /// "the action find on shop.orders". Any other error is left as it is.
    #[must_use]
    pub fn needing(self, privileges: &str) -> Self {
        if self.code == Some(UNAUTHORIZED) && self.cause == "not authorized" {
            self.with_fix(format!("grant the MongoDB user {privileges}"))
        } else {
            self
        }
    }

    /// `logs_in` says that the client is known to have credentials.
    pub(crate) fn classify(action: &str, error: &Error, logs_in: bool) -> Self {
        let failure = Self { code: code(error), ..Self::transient(action, cause(error)) };
        let says = |words| failure.cause.contains(words);
        let kind = error.kind.as_ref();
        match failure.code {
            // Dropping a user logs its connections out, as happens when credentials rotate.
            Some(UNAUTHORIZED) if says("requires authentication") && logs_in => failure.login(),
            Some(UNAUTHORIZED) if says("requires authentication") => {
                failure.fatal("put a user name and password in the MongoDB URI")
            }
            // The server's text repeats the whole command, documents included.
            Some(UNAUTHORIZED) => Self { cause: "not authorized".into(), ..failure }
                .fatal("grant the MongoDB user the privileges for this"),
            Some(AUTHENTICATION_FAILED) => failure.login(),
            Some(code)
                if NOT_A_REPLICA_SET.contains(&code)
                    || code == ILLEGAL_OPERATION && says("replica set") =>
            {
                Self { code: Some(code), ..Self::standalone(action) }
            }
            Some(INVALID_NAMESPACE) => failure.fatal("correct the database or collection name"),
            Some(DOCUMENT_VALIDATION_FAILURE) => {
                failure.fatal("remove the collection's validator, or use another collection")
            }
            Some(_) => failure,
            None if matches!(kind, ErrorKind::Authentication { .. }) || says("SCRAM failure") => {
                failure.login()
            }
            None if matches!(kind, ErrorKind::InvalidTlsConfig { .. }) => {
                failure.fatal("check that tlsCAFile and tlsCertificateKeyFile name PEM files")
            }
            None if matches!(kind, ErrorKind::IncompatibleServer { .. }) => {
                failure.fatal("upgrade the MongoDB server")
            }
            // A new client reads the certificate files again, in case they were renewed.
            None if says("certificate") || says("received fatal alert") => {
                Self { blames_credentials: true, ..failure }.with_fix(
                    "check that tlsCAFile names the server's CA, that its certificate lists this \
                     host name, and that tlsCertificateKeyFile is one that it accepts",
                )
            }
            None => failure,
        }
    }

    pub(crate) fn standalone(action: &str) -> Self {
        Self::transient(action, "the server is standalone, not a replica set".into())
            .fatal("start mongod with --replSet rs0, then run rs.initiate() once in mongosh")
    }

    /// The server's reply lacks what it should hold.
    #[doc(hidden)]
    pub fn unreadable(action: &str, why: &bson::error::Error) -> Self {
        Self::transient(action, clip(&format!("the server's reply is unreadable: {why}")))
    }

    pub(crate) fn timed_out(action: &str, limit: Duration) -> Self {
        Self::transient(action, format!("MongoDB did not answer within {limit:.0?}"))
    }

    pub(crate) fn retry(action: &str, why: &Fault) -> Self {
        Self { fix: why.fix().map(Into::into), ..Self::transient(action, why.message().into()) }
    }

    pub(crate) fn blames_credentials(&self) -> bool {
        self.blames_credentials
    }

    fn transient(action: &str, cause: String) -> Self {
        let class = FaultClass::Transient;
        Self {
            action: action.into(),
            cause,
            code: None,
            class,
            fix: None,
            blames_credentials: false,
        }
    }

    fn fatal(self, fix: &str) -> Self {
        Self { class: FaultClass::Fatal, ..self }.with_fix(fix)
    }

    fn login(self) -> Self {
        let cause = format!("the login to MongoDB failed ({})", self.cause);
        Self { cause, blames_credentials: true, ..self }
            .with_fix("check the user name, password and authSource in the MongoDB URI")
    }
}

impl From<LinkError> for Fault {
    fn from(error: LinkError) -> Self {
        let fault = Fault::new(error.class, error.to_string()).with_summary(match error.code {
            _ if error.blames_credentials => "cannot log in to MongoDB",
            Some(UNAUTHORIZED) => "the MongoDB user lacks a privilege",
            Some(_) => "MongoDB answers with an error",
            None => "cannot reach MongoDB",
        });
        match error.fix {
            Some(fix) => fault.with_fix(fix),
            None => fault,
        }
    }
}

fn code(error: &Error) -> Option<i32> {
    server_error(error).map(|(code, _)| code)
}

fn server_error(error: &Error) -> Option<(i32, &str)> {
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

/// One short line.
pub(crate) fn cause(error: &Error) -> String {
    let text = match (server_error(error), error.kind.as_ref()) {
        (Some((code, message)), _) => return format!("{} (code {code})", clip(message)),
        (None, ErrorKind::ServerSelection { message, .. }) => summarize_topology(message),
        (None, ErrorKind::InvalidArgument { message, .. }) => message.clone(),
        (None, kind) => without_driver_details(&kind.to_string()).replace("Kind: ", ""),
    };
    clip(&text)
}

fn clip(text: &str) -> String {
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
        (Some((_, error)), _) => without_driver_details(error).replace("I/O error: ", ""),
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
