//! Why a program ends early, and the exit status that says so.

use dispatcher_core::Fault;

use crate::text::{mask_words, one_line};

/// A failure to report before exiting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    status: u8,
    message: String,
    fix: Option<String>,
}

impl Error {
    /// Bad usage or config: exit status 2.
    pub fn usage(message: impl Into<String>) -> Self {
        Self { status: 2, message: message.into(), fix: None }
    }

    /// The work failed: exit status 1.
    pub fn failure(message: impl Into<String>) -> Self {
        Self { status: 1, message: message.into(), fix: None }
    }

    /// Adds what the operator should do.
    #[must_use]
    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// The exit status.
    pub fn status(&self) -> u8 {
        self.status
    }

    /// The cause, with any URI in it masked.
    pub fn message(&self) -> String {
        mask_words(&self.message)
    }

    /// What the operator should do, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.fix.as_deref()
    }

    pub(crate) fn with_fix_of(self, fault: &Fault) -> Self {
        Self { fix: fault.fix().map(str::to_owned), ..self }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::failure(fault.message()).with_fix_of(&fault)
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&one_line(&self.message()))?;
        match &self.fix {
            Some(fix) => write!(f, "\n  fix: {}", one_line(fix)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}
