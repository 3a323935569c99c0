//! Says why a connection could not be opened.

use std::{fmt, time::Duration};

use crate::{Error, ErrorKind, endpoint::Endpoint, tls};

const ADDRESS_FIX: &str = "check that RabbitMQ is running, and that the URI has its host and port";
const LOGIN_FIX: &str = "check user, password and vhost";
/// RabbitMQ waits 3 s before it turns down a password, and connecting takes some time before that.
const REFUSAL_TIME: Duration = Duration::from_secs(4);

/// amqprs keeps only the text of a failure.
pub(crate) fn explain(cause: &amqprs::error::Error, endpoint: &Endpoint) -> Error {
    let text = cause.to_string();
    let text = text.trim_start_matches("AMQP network error: ");
    let text = text.trim_start_matches("network io error: ");
    if let Some(error) = tls::failure(text).filter(|_| endpoint.secure) {
        return error;
    }
    if let Some(start) = text.find("NOT_ALLOWED").or_else(|| text.find("ACCESS_REFUSED")) {
        let reason = text[start..].split("\")").next().unwrap_or_default();
        return Error::new(ErrorKind::Login, reason).with_fix(LOGIN_FIX);
    }
    if text.contains("authentication '") {
        return Error::new(ErrorKind::Login, text).with_fix(
            "add the mechanism to the broker's auth_mechanisms, or change auth_mechanism in the URI",
        );
    }
    // The broker explains a wrong password only to clients that ask it to, which amqprs does not.
    if ["peer shutdown", "reset", "close_notify"].iter().any(|sign| text.contains(sign)) {
        return Error::new(ErrorKind::Login, format!("closed during login: {LOGIN_FIX}"));
    }
    let error = unreachable(text);
    if text.contains("interrupted") || text.contains("framing") {
        return error.with_fix("check that this is an AMQP port, and use amqps:// for a TLS one");
    }
    error
}

pub(crate) fn unreachable(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, cause.to_string()).with_fix(ADDRESS_FIX).explain_open_files()
}

pub(crate) fn io_failure(cause: std::io::Error) -> Error {
    unreachable(&cause).with_source(cause)
}

pub(crate) fn no_answer(limit: Duration) -> Error {
    let error = Error::new(ErrorKind::Timeout, format!("no answer in {limit:?}"));
    if limit >= REFUSAL_TIME {
        return error.with_fix("check the host and port in the URI, and any firewall on the way");
    }
    error.with_fix(
        "check the password, which RabbitMQ takes 3 s to refuse, or allow more time to connect, \
         as with connection_timeout in the URI",
    )
}
