//! What can go wrong between here and the broker.

/// A failure to configure, reach or use the broker. Its text never holds a password.
///
/// `Display` gives the cause alone; the alternate form, `{:#}`, adds the fix on a second line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    fix: Option<&'static str>,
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
}

impl Error {
    /// The class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What the operator should do, where that is known.
    pub fn fix(&self) -> Option<&'static str> {
        self.fix
    }

    /// The broker's `max_message_size`, if it closed the channel over a larger body.
    #[doc(hidden)]
    pub fn size_limit(&self) -> Option<usize> {
        if self.kind != ErrorKind::Refused(406) {
            return None;
        }
        let (_, sizes) = self.message.rsplit_once("PRECONDITION_FAILED - message size ")?;
        sizes.rsplit_once("max size ")?.1.trim().parse().ok()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), fix: None }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn refused(code: u16, text: &str) -> Self {
        let fix = match code {
            403 => Some("check the user's configure, write and read permissions on this vhost"),
            _ => None,
        };
        Self { kind: ErrorKind::Refused(code), message: format!("{code} {text}"), fix }
    }

    pub(crate) fn with_fix(mut self, fix: &'static str) -> Self {
        self.fix = Some(fix);
        self
    }

    pub(crate) fn during(mut self, action: impl std::fmt::Display) -> Self {
        self.message = format!("cannot {action}: {}", self.message);
        self
    }

    /// Joins the failures of two addresses. One that answered says more than one that did not.
    pub(crate) fn and(self, other: Self) -> Self {
        let message = format!("{}; {}", self.message, other.message);
        let telling = if self.kind == ErrorKind::Unreachable { other } else { self };
        Self { message, ..telling }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        match self.fix {
            Some(fix) if f.alternate() => write!(f, "\n  fix: {fix}"),
            _ => Ok(()),
        }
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

impl From<Error> for dispatcher_core::Fault {
    fn from(error: Error) -> Self {
        error.fix().into_iter().fold(Self::fatal(error.message()), Self::with_fix)
    }
}
