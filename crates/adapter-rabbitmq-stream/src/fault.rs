//! Says in words what went wrong. All of it can be repaired while the feed waits.

use std::fmt::Display;

use dispatcher_amqp_link::{Error, ErrorKind};
use dispatcher_core::Fault;

/// The protocol's response codes.
pub(crate) mod code {
    pub(crate) const OK: u16 = 1;
    pub(crate) const NO_STREAM: u16 = 2;
    pub(crate) const STREAM_EXISTS: u16 = 5;
    pub(crate) const NOT_AVAILABLE: u16 = 6;
    pub(crate) const NO_MECHANISM: u16 = 7;
    pub(crate) const WRONG_LOGIN: u16 = 8;
    pub(crate) const LOOPBACK_ONLY: u16 = 11;
    pub(crate) const NO_VHOST: u16 = 12;
    pub(crate) const TOO_LARGE: u16 = 14;
    pub(crate) const ACCESS_REFUSED: u16 = 16;
    pub(crate) const PRECONDITION_FAILED: u16 = 17;
    pub(crate) const NO_PUBLISHER: u16 = 18;
}

const UNREACHABLE: &str = "cannot reach the broker";
const PORT_FIX: &str = "check that the node runs, that it has the plug-in (`rabbitmq-plugins enable \
                        rabbitmq_stream`), and that its stream port is open: 5552, 5551 with TLS, \
                        or the port in rabbitmq.stream_uri";

/// Fails unless the broker's answer to `action` is a success.
pub(crate) fn require_ok(code: u16, action: impl Display) -> Result<(), Fault> {
    match code {
        code::OK => Ok(()),
        code => Err(refused(code).with_context(format_args!("cannot {action}"))),
    }
}

pub(crate) fn refused(code: u16) -> Fault {
    let login = |cause: &str, fix: &str| {
        Fault::transient(cause).with_fix(fix).with_summary("cannot log in to the broker")
    };
    match code {
        code::NO_STREAM => Fault::transient("the stream does not exist"),
        code::NOT_AVAILABLE | code::NO_PUBLISHER => Fault::transient("the stream is not available")
            .with_fix("unless its leader is just moving, check that most of its nodes are up")
            .with_summary("its stream is not available"),
        code::NO_MECHANISM => login(
            "the broker does not offer the login's mechanism",
            "add it to the broker's auth_mechanisms, or change auth_mechanism in the URI",
        ),
        code::WRONG_LOGIN => login("the broker refused the login", "check user and password"),
        code::LOOPBACK_ONLY => {
            login("this user may log in only from the broker's own host", "use another user")
        }
        code::NO_VHOST => login(
            "the vhost does not exist, or is closed to this user",
            "check the vhost, and the user's permissions on it",
        ),
        code::TOO_LARGE => Fault::transient("a frame is too large")
            .with_fix("raise stream.frame_max on the broker"),
        code::ACCESS_REFUSED => Fault::transient("access refused")
            .with_fix(
                "give the user the write and read permissions on the stream, and configure if the \
                 feed is to declare it; a super stream needs them on its name and on each partition",
            )
            .with_summary("the broker's user lacks a permission"),
        code::PRECONDITION_FAILED => Fault::transient("a precondition failed").with_fix(
            "check that no queue or exchange of another kind has the name; the broker's log has \
             the reason",
        ),
        code => Fault::transient(format!("the broker answered with the code {code}"))
            .with_fix("look for the reason in the broker's log"),
    }
}

/// What the broker's "precondition failed" means for a new publisher.
pub(crate) fn alarm() -> Fault {
    Fault::transient("the broker takes no new publisher now")
        .with_fix("check the broker for a disk alarm; nothing is lost meanwhile")
        .with_summary("the broker takes no new publisher; look for a disk alarm")
}

pub(crate) fn of_socket(error: Error) -> Fault {
    let is_closed = error.kind() == ErrorKind::Unreachable && !error.is_about_open_files();
    let (summary, fault) = (error.summary(), Fault::from(error));
    let fault = fault.with_summary(summary);
    if is_closed { fault.with_fix(PORT_FIX) } else { fault }
}

pub(crate) fn lost(cause: impl Display) -> Fault {
    Fault::transient(format!("the connection to the broker was lost: {cause}"))
        .with_summary(UNREACHABLE)
}

/// For a server that takes the connection, and does not answer the first request.
pub(crate) fn not_a_stream_port(fault: Fault) -> Fault {
    if fault.fix().is_some() {
        return fault;
    }
    let fix = format!("{PORT_FIX}; a port with TLS needs rabbitmq-stream+tls://");
    fault.with_summary(UNREACHABLE).with_fix(fix)
}

/// Lists the failures of several nodes. One that answered decides the fix.
pub(crate) fn join(mut failures: Vec<Fault>) -> Fault {
    failures.sort_by_key(|fault| fault.summary() == UNREACHABLE);
    let Some(first) = failures.first() else { return not_connected() };
    let causes = Vec::from_iter(failures.iter().map(Fault::message)).join("; ");
    first
        .fix()
        .into_iter()
        .fold(Fault::transient(causes), Fault::with_fix)
        .with_summary(first.summary())
}

pub(crate) fn malformed() -> Fault {
    Fault::transient("the server's answer is not in RabbitMQ's stream protocol")
}

pub(crate) fn not_connected() -> Fault {
    Fault::transient("there is no connection to the broker")
}
