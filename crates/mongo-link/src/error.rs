//! The driver's errors, classified.

use std::time::Duration;

use dispatcher_core::{Fault, FaultClass};
use mongodb::error::{Error, ErrorKind};

use crate::cause::{cause, clip, server_error};
use crate::codes::{ATLAS_ERROR, DUPLICATE_KEY, UNAUTHORIZED};
use crate::tls;

const AUTHENTICATION_FAILED: i32 = 18;
const ILLEGAL_OPERATION: i32 = 20;
const INVALID_NAMESPACE: i32 = 73;
const DOCUMENT_VALIDATION_FAILURE: i32 = 121;
const NOT_A_REPLICA_SET: [i32; 3] = [76, 123, 40573];
/// Not authorized, no such command, and not supported.
const REFUSALS: [i32; 3] = [UNAUTHORIZED, 59, 115];
const ATLAS_UNAUTHORIZED: [&str; 3] =
    ["user is not allowed to do action", "not authorized on", "(Unauthorized)"];
/// Troubles that pass, and so must not excuse a check as a command that the tier lacks does.
const ATLAS_TROUBLES: [&str; 4] = ["quota", "remote error", "timed out", "timeout"];

/// A failed call: a [`Fault`] with the server's error code. The fault is transient unless only an
/// operator can fix it. Its source is the driver's error, unless that could quote a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{fault}")]
pub struct LinkError {
    fault: Fault,
    /// Where the cause begins in the fault's message, after the action.
    cause_start: usize,
    code: Option<i32>,
    /// Whether a new client, with the credentials read again, might succeed.
    pub(crate) blames_credentials: bool,
}

impl LinkError {
    /// Classifies an error that the driver gave while trying to do `action`.
    pub fn new(action: &str, error: &Error) -> Self {
        Self::classify(action, error, false)
    }

    /// The server's error code, where it sent one, as [`error_code`] gives it.
    pub fn code(&self) -> Option<i32> {
        self.code
    }

    /// Whether the server will not run this command for this user.
    pub fn is_refusal(&self) -> bool {
        let is_refusal = match self.code {
            Some(ATLAS_ERROR) => {
                let cause = self.cause().to_lowercase();
                !ATLAS_TROUBLES.iter().any(|words| cause.contains(words))
            }
            code => code.is_some_and(|code| REFUSALS.contains(&code)),
        };
        is_refusal && !self.blames_credentials
    }

    /// What went wrong, without the action.
    pub fn cause(&self) -> &str {
        &self.fault.message()[self.cause_start..]
    }

    /// Replaces the advice on what the operator should do.
    #[must_use]
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fault: self.fault.with_fix(fix), ..self }
    }

    /// If the user lacks a privilege, advises granting `privileges`, such as
    /// "the action find on shop.orders". Any other error is left as it is.
    #[must_use]
    pub fn needing(self, privileges: &str) -> Self {
        if self.code == Some(UNAUTHORIZED) && self.cause() == "not authorized" {
            self.with_fix(format!("grant the MongoDB user {privileges}"))
        } else {
            self
        }
    }

    /// The server's reply lacks what it should hold.
    pub fn unreadable(action: &str, why: &bson::error::Error) -> Self {
        Self::transient(action, &clip(&format!("the server's reply is unreadable: {why}")))
    }

    pub(crate) fn classify(action: &str, error: &Error, has_credentials: bool) -> Self {
        let (code, cause, kind) = (error_code(error), cause(error), error.kind.as_ref());
        let says = |words| cause.contains(words);
        let fatal = |fix| Self::of_class(FaultClass::Fatal, action, &cause).with_fix(fix);
        let credentials = |cause: &str, fix| {
            Self { blames_credentials: true, ..Self::transient(action, cause) }.with_fix(fix)
        };
        let login = || {
            let fix = "check the user name, password and authSource in the MongoDB URI";
            credentials(&format!("the login to MongoDB failed ({cause})"), fix)
        };
        let mut failure = match (code, kind) {
            // Dropping a user logs its connections out, as happens when credentials rotate.
            (Some(UNAUTHORIZED), _) if says("requires authentication") => match has_credentials {
                true => login(),
                false => fatal("put a user name and password in the MongoDB URI"),
            },
            // The server's text repeats the whole command, documents included.
            (Some(UNAUTHORIZED), _) => Self::of_class(FaultClass::Fatal, action, "not authorized")
                .with_fix("grant the MongoDB user the privileges for this operation"),
            (Some(ILLEGAL_OPERATION), _) if says("replica set") => Self::standalone(action),
            (Some(code), _) if NOT_A_REPLICA_SET.contains(&code) => Self::standalone(action),
            (Some(INVALID_NAMESPACE), _) => fatal("correct the database or collection name"),
            (Some(DOCUMENT_VALIDATION_FAILURE), _) => {
                fatal("remove the collection's validator, or use another collection")
            }
            (Some(AUTHENTICATION_FAILED), _) | (None, ErrorKind::Authentication { .. }) => login(),
            (None, _) if says("SCRAM failure") => login(),
            (Some(ATLAS_ERROR), _) if says("bad auth") => login(),
            (Some(ATLAS_ERROR), _) if says("space quota") => Self::transient(action, &cause)
                .with_fix("free some storage in the Atlas cluster, or move it to a larger tier"),
            (None, ErrorKind::InvalidTlsConfig { .. }) => match tls::explain_client_files(&cause) {
                Some(problem) => {
                    Self::of_class(FaultClass::Fatal, action, problem.cause).with_fix(problem.fix)
                }
                None => fatal("check that tlsCAFile and tlsCertificateKeyFile name PEM files"),
            },
            (None, ErrorKind::IncompatibleServer { .. }) => fatal("upgrade the MongoDB server"),
            // A new client reads the certificate files again, in case they were renewed.
            (None, _) if let Some(fix) = tls::fix_for(&cause) => credentials(&cause, fix),
            (None, _) if says(tls::NO_HANDSHAKE.cause) => {
                Self::transient(action, &cause).with_fix(tls::NO_HANDSHAKE.fix)
            }
            (None, _) if says("certificate") || says("received fatal alert") => credentials(
                &cause,
                "check that tlsCAFile names the server's CA, that its certificate lists this host \
                 name, and that tlsCertificateKeyFile is one that it accepts",
            ),
            (None, ErrorKind::ServerSelection { .. })
                if says("unexpected end of file") || says("reset by peer") =>
            {
                Self::transient(action, &cause)
                    .with_fix("if the server requires TLS, add tls=true to the MongoDB URI")
            }
            // A replica set that is not initiated has its advice in the cause.
            (None, _) if says("no MongoDB primary is reachable") && !says("rs.initiate()") => {
                Self::transient(action, &cause).with_fix(
                    "check that MongoDB is running and has a primary, and that this machine can \
                     reach the hosts in the MongoDB URI and in rs.conf()",
                )
            }
            _ => Self::transient(action, &cause),
        };
        // Programs log a fault's sources, so the server's raw reply is left out, and so are the
        // errors that concern credentials or quote a document.
        let quotes_document =
            matches!(code, Some(UNAUTHORIZED | DOCUMENT_VALIDATION_FAILURE | DUPLICATE_KEY))
                || matches!(
                    kind,
                    ErrorKind::Write(_) | ErrorKind::InsertMany(_) | ErrorKind::BulkWrite(_)
                );
        if !quotes_document && !failure.blames_credentials {
            failure.fault = failure.fault.with_source(Error::from(kind.clone()));
        }
        Self { code, ..failure }
    }

    pub(crate) fn standalone(action: &str) -> Self {
        Self::of_class(FaultClass::Fatal, action, "the server is standalone, not a replica set")
            .with_fix("start mongod with --replSet rs0, then run rs.initiate() once in mongosh")
    }

    /// A transient error with the cause and the fix of `why`.
    pub(crate) fn retry(action: &str, why: &Fault) -> Self {
        why.fix().into_iter().fold(Self::transient(action, why.message()), Self::with_fix)
    }

    pub(crate) fn timed_out(action: &str, limit: Duration) -> Self {
        Self::transient(action, &format!("MongoDB did not answer within {limit:.0?}"))
    }

    pub(crate) fn transient(action: &str, cause: &str) -> Self {
        Self::of_class(FaultClass::Transient, action, cause)
    }

    fn of_class(class: FaultClass, action: &str, cause: &str) -> Self {
        let fault = Fault::new(class, format!("cannot {action}: {cause}"));
        let cause_start = fault.message().len() - cause.len();
        Self { fault, cause_start, code: None, blames_credentials: false }
    }
}

impl From<LinkError> for Fault {
    fn from(error: LinkError) -> Self {
        error.fault.with_summary(match error.code {
            _ if error.blames_credentials => "cannot log in to MongoDB",
            Some(UNAUTHORIZED) => "the MongoDB user lacks a privilege",
            Some(_) => "MongoDB answers with an error",
            None => "cannot reach MongoDB",
        })
    }
}

/// The server's code for a failed command, or for the first write that failed. A missing privilege
/// is 13, also where Atlas reports it as 8000.
pub fn error_code(error: &Error) -> Option<i32> {
    server_error(error).map(|(code, message)| match code {
        ATLAS_ERROR if ATLAS_UNAUTHORIZED.iter().any(|words| message.contains(words)) => {
            UNAUTHORIZED
        }
        code => code,
    })
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn fault_with_code(code: i32) -> Fault {
        let reply = bson::doc! { "code": code, "codeName": "", "errmsg": "{ pwd: hunter2 }" };
        let error = ErrorKind::Command(bson::deserialize_from_document(reply).unwrap());
        LinkError::new("read", &error.into()).into()
    }

    #[test]
    fn the_drivers_error_is_the_source_unless_it_quotes_the_command() {
        let fault = fault_with_code(91);
        assert_eq!(fault.source().and_then(|e| e.downcast_ref()).and_then(error_code), Some(91));
        assert!(!format!("{:?}", fault_with_code(UNAUTHORIZED)).contains("hunter2"));
    }
}
