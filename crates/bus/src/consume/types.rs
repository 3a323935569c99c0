//! Which message types a handler takes.

use regex::Regex;

use crate::{Envelope, Error};

/// Which message types a handler takes. A string or a list of strings converts into it.
#[derive(Clone, Debug)]
pub struct Types(Rule);

#[derive(Clone, Debug)]
enum Rule {
    Any,
    Names(Vec<String>),
    Regex(Result<Regex, regex::Error>),
}

impl Types {
    /// Every message, even one with no type.
    pub fn any() -> Self {
        Self(Rule::Any)
    }

    /// The types that contain a match of this regular expression; anchor it with `^` and `$`. If
    /// the expression is invalid, the subscriber fails to start.
    pub fn regex(pattern: &str) -> Self {
        Self(Rule::Regex(Regex::new(pattern)))
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        match &self.0 {
            Rule::Regex(Err(cause)) => Err(Error::config(format!(
                "a handler's pattern is not a valid regular expression: {cause}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn take(&self, types: &[String], envelope: &dyn Envelope) -> bool {
        match &self.0 {
            Rule::Any => true,
            Rule::Names(names) => {
                names.iter().any(|name| types.iter().any(|it| envelope.is_named(it, name)))
            }
            Rule::Regex(regex) => {
                regex.iter().any(|regex| types.iter().any(|it| regex.is_match(it)))
            }
        }
    }
}

impl From<&str> for Types {
    fn from(name: &str) -> Self {
        [name].into()
    }
}

impl From<String> for Types {
    fn from(name: String) -> Self {
        [name].into()
    }
}

impl<T: Into<String>, const N: usize> From<[T; N]> for Types {
    fn from(names: [T; N]) -> Self {
        Vec::from(names).into()
    }
}

impl<T: Into<String>> From<Vec<T>> for Types {
    fn from(names: Vec<T>) -> Self {
        Self(Rule::Names(names.into_iter().map(Into::into).collect()))
    }
}
