//! What can go wrong between here and the broker.

use std::fmt;

use dispatcher_core::Fault;

/// How the operating system's `EMFILE` and `ENFILE` end. amqprs keeps only the text of a failure.
const OUT_OF_FILES: [&str; 2] = ["(os error 24)", "(os error 23)"];

/// A failure to configure, reach or use the broker. Its text never holds a password.
///
/// `Display` gives the cause alone; the alternate form, `{:#}`, adds the fix on a second line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    fault: Fault,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URI, a file or a name cannot be used as given.
    Config,
    /// No broker answered.
    Unreachable,
    /// The TLS handshake failed.
    Tls,
    /// The broker did not accept the user, the password or the virtual host.
    Login,
    /// The broker took too long.
    Timeout,
    /// An open connection ended.
    Lost,
    /// The broker refused a request, with this AMQP reply code.
    Refused(u16),
    /// The message does not fit the protocol, and was not sent.
    Unpublishable,
    /// The [`Publisher`](crate::Publisher) has been closed.
    Closed,
}

impl Error {
    /// The class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause.
    pub fn message(&self) -> &str {
        self.fault.message()
    }

    /// What the operator should do, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.fault.fix()
    }

    /// The broker's `max_message_size`, if it closed the channel over a larger body.
    pub fn size_limit(&self) -> Option<usize> {
        if self.kind != ErrorKind::Refused(406) {
            return None;
        }
        let (_, sizes) = self.message().rsplit_once("PRECONDITION_FAILED - message size ")?;
        sizes.rsplit_once("max size ")?.1.trim().parse().ok()
    }

    /// Whether a message was refused because only other exchanges may publish to its exchange.
    pub fn is_about_internal_exchange(&self) -> bool {
        self.kind == ErrorKind::Refused(403)
            && self.message().contains("ACCESS_REFUSED - cannot publish to internal exchange")
    }

    /// Whether a socket or a file could not be opened because too many are open.
    pub fn is_about_open_files(&self) -> bool {
        cfg!(unix) && OUT_OF_FILES.iter().any(|sign| self.message().contains(sign))
    }

    /// What a feed that publishes says of it without authentication. See [`Fault::summary`].
    pub fn summary(&self) -> &'static str {
        match self.kind {
            _ if self.is_about_open_files() => "the limit on open files is reached",
            ErrorKind::Unreachable | ErrorKind::Timeout => "cannot reach the broker",
            ErrorKind::Tls => "cannot set up TLS to the broker",
            ErrorKind::Login => "cannot log in to the broker",
            _ if self.is_about_internal_exchange() => "its exchange is internal",
            ErrorKind::Refused(403) => "the broker's user lacks a permission",
            ErrorKind::Refused(404) => "its exchange does not exist",
            ErrorKind::Unpublishable => "a record cannot be published",
            _ => "cannot publish to the broker",
        }
    }

    /// Names the limit on open files, if that is the cause.
    pub(crate) fn explain_open_files(self) -> Self {
        if !self.is_about_open_files() {
            return self;
        }
        let fault = self.fault.with_context("the limit on open files is reached").with_fix(
            "raise the limit with `ulimit -n`, with LimitNOFILE in a systemd unit, or with \
             `--ulimit nofile` for a container",
        );
        Self { fault, ..self }
    }

    /// Whether the user's topic permissions do not match a routing key.
    pub(crate) fn is_about_topic(&self) -> bool {
        self.kind == ErrorKind::Refused(403) && self.message().contains("access to topic '")
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, fault: Fault::transient(message) }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn refused(code: u16, text: &str) -> Self {
        let error = Self::new(ErrorKind::Refused(code), format!("{code} {text}"));
        let fix = match code {
            403 if error.is_about_internal_exchange() => {
                "use an exchange that is not internal; to reach the internal exchange, bind it \
                 to the exchange that you publish to"
            }
            403 if error.is_about_topic() => {
                "let the user's topic permissions on this exchange match the routing key, with rabbitmqctl set_topic_permissions"
            }
            403 if text.contains("reserved prefix") => "use a name that does not start with amq.",
            403 => "check the user's configure, write and read permissions on this vhost",
            _ => return error,
        };
        error.with_fix(fix)
    }

    pub(crate) fn blocked(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Timeout, message)
            .with_fix("check the broker for a memory or disk alarm")
    }

    pub(crate) fn too_large(size: usize, limit: usize) -> Self {
        let message = format!("the body is {size} bytes long, and the broker allows {limit}");
        Self::new(ErrorKind::Unpublishable, message)
            .with_fix("send a smaller message, or raise the broker's max_message_size")
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the publisher has been closed")
    }

    pub(crate) fn with_fix(self, fix: &str) -> Self {
        Self { fault: self.fault.with_fix(fix), ..self }
    }

    /// Only an error of the operating system is kept, since no such error can quote a password.
    pub(crate) fn with_source(self, source: std::io::Error) -> Self {
        Self { fault: self.fault.with_source(source), ..self }
    }

    pub(crate) fn during(self, action: impl fmt::Display) -> Self {
        Self { fault: self.fault.with_context(format_args!("cannot {action}")), ..self }
    }

    /// Joins the failures of two addresses. An address that answered decides the kind and the fix.
    pub(crate) fn and(self, other: Self) -> Self {
        let message = format!("{}; {}", self.message(), other.message());
        let deciding = if self.kind == ErrorKind::Unreachable { other } else { self };
        let joined = deciding.fix().into_iter().fold(Fault::transient(message), Fault::with_fix);
        Self { kind: deciding.kind, fault: joined.with_source(deciding) }
    }
}

/// The fault is transient, because whatever is wrong with the broker can be repaired meanwhile.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        error.fault
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.fault.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_limit_is_read_from_both_wordings() {
        for wording in ["configured max size", "max size"] {
            let text = format!("PRECONDITION_FAILED - message size 99 is larger than {wording} 64");
            assert_eq!(Error::refused(406, &text).during("publish").size_limit(), Some(64));
        }
        assert_eq!(Error::refused(406, "PRECONDITION_FAILED - max size 5").size_limit(), None);
    }
}
