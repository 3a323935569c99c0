//! The one error type that carries a cause with its fix.

use std::error::Error;
use std::sync::Arc;

/// A failure that an adapter has classified. Its text never holds a password.
///
/// `Display` gives the cause alone; the alternate form, `{:#}`, adds the fix on a second line.
/// [`Error::source`] gives the underlying error, where there is one. Equality ignores it.
#[derive(Clone, Debug)]
pub struct Fault {
    class: FaultClass,
    message: String,
    fix: Option<String>,
    summary: Option<&'static str>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// How the dispatcher responds to a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultClass {
    /// The call is repeated with backoff, for ever.
    Transient,
    /// There is proof that the source cannot go on from the position, so a replay starts.
    PositionLost,
    /// The record itself is at fault and can never be published.
    Poison,
    /// The lease is lost: another instance owns the feed, so this one stands by.
    Deposed,
    /// Only an operator can fix it, so the feed halts.
    Fatal,
    /// The config or the arguments are wrong, so nothing was tried.
    Config,
}

impl Fault {
    /// A failure of the given class.
    pub fn new(class: FaultClass, message: impl Into<String>) -> Self {
        Self { class, message: message.into(), fix: None, summary: None, source: None }
    }

    /// See [`FaultClass::Transient`].
    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(FaultClass::Transient, message)
    }

    /// See [`FaultClass::PositionLost`].
    pub fn position_lost(message: impl Into<String>) -> Self {
        Self::new(FaultClass::PositionLost, message)
    }

    /// See [`FaultClass::Poison`].
    pub fn poison(message: impl Into<String>) -> Self {
        Self::new(FaultClass::Poison, message)
    }

    /// See [`FaultClass::Deposed`].
    pub fn deposed(message: impl Into<String>) -> Self {
        Self::new(FaultClass::Deposed, message)
    }

    /// See [`FaultClass::Fatal`].
    pub fn fatal(message: impl Into<String>) -> Self {
        Self::new(FaultClass::Fatal, message)
    }

    /// See [`FaultClass::Config`].
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(FaultClass::Config, message)
    }

    /// Adds what the operator should do.
    #[must_use]
    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// Keeps the underlying error, so that a caller can downcast it. It must hold no password.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        self.source = Some(source.into().into());
        self
    }

    /// Changes how the dispatcher responds.
    #[must_use]
    pub fn with_class(self, class: FaultClass) -> Self {
        Self { class, ..self }
    }

    /// Puts `context` and a colon before the cause.
    #[must_use]
    pub fn with_context(mut self, context: impl std::fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Names the kind of fault, for [`summary`](Self::summary).
    #[must_use]
    pub fn with_summary(mut self, summary: &'static str) -> Self {
        self.summary = Some(summary);
        self
    }

    /// Like [`with_summary`](Self::with_summary), but keeps a summary that is already set.
    #[must_use]
    pub fn or_summary(mut self, summary: &'static str) -> Self {
        self.summary.get_or_insert(summary);
        self
    }

    /// A short description that is safe to show without authentication, as `/readyz` does. It is
    /// fixed text, so unlike the cause and the fix it cannot hold an id, a user name or an address.
    pub fn summary(&self) -> &'static str {
        self.summary.unwrap_or(match self.class {
            FaultClass::Transient => "a call to a server has failed",
            FaultClass::PositionLost => "its position is lost",
            FaultClass::Poison => "a record cannot be published",
            FaultClass::Deposed => "another instance holds the lease",
            FaultClass::Fatal | FaultClass::Config => "it needs an operator",
        })
    }

    /// How the dispatcher responds.
    pub fn class(&self) -> FaultClass {
        self.class
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What the operator should do, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.fix.as_deref()
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        match &self.fix {
            Some(fix) if f.alternate() => write!(f, "\n  fix: {fix}"),
            _ => Ok(()),
        }
    }
}

impl Error for Fault {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl PartialEq for Fault {
    fn eq(&self, other: &Self) -> bool {
        (self.class, &self.message, &self.fix, self.summary)
            == (other.class, &other.message, &other.fix, other.summary)
    }
}

impl Eq for Fault {}
