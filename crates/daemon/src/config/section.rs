//! Typed access to one table of the config, with errors that name the key and its origin.

use std::fmt::Display;
use std::path::PathBuf;

use dispatcher_core::Fault;

use super::{Config, Entry, FromConfig, Origin, Path, Value, dotted, file, fold, split};
use crate::Error;

/// One table of a [`Config`]. An empty value counts as no value, and hides those below it.
pub struct Section<'a> {
    config: &'a Config,
    /// Searched in order.
    tables: Vec<Path>,
}

/// A secret that is given in place, or kept in a file so that it can be rotated.
pub enum Secret {
    /// One value or more.
    Values(Vec<String>),
    /// A file that was readable when the config was read.
    File(PathBuf),
}

impl<'a> Section<'a> {
    pub(super) fn new(config: &'a Config, tables: Vec<Path>) -> Self {
        Self { config, tables }
    }

    /// The key's value, if it has one.
    pub fn get<T: FromConfig>(&self, key: &str) -> Result<Option<T>, Error> {
        let Some(entry) = self.entry(key) else { return Ok(None) };
        entry.value.read().map(Some).ok_or_else(|| self.expected(key, T::EXPECTED))
    }

    /// The key's value, or an error that says how to set it.
    pub fn require<T: FromConfig>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// One of `choices`, whose names are matched ignoring case, `-` and `_`.
    pub fn choice<T: Clone>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
        let Some(entry) = self.entry(key) else { return Ok(None) };
        let given = entry.value.read::<String>().map(|text| fold(&text));
        match choices.iter().find(|(name, _)| Some(fold(name)) == given) {
            Some((_, choice)) => Ok(Some(choice.clone())),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(self.expected(key, &format!("one of {}", names.join(", "))))
            }
        }
    }

    /// A list of texts. A single text is a list of one.
    pub fn list(&self, key: &str) -> Result<Vec<String>, Error> {
        let items = match self.entry(key).map(|entry| &entry.value) {
            None => &[],
            Some(Value::List(items)) => items.as_slice(),
            Some(one) => std::slice::from_ref(one),
        };
        let texts: Option<_> = items.iter().map(Value::read).collect();
        texts.ok_or_else(|| self.expected(key, "text in quotes, or a list of such"))
    }

    /// A path. In a file, a relative one starts from that file's folder.
    pub fn path(&self, key: &str) -> Result<Option<PathBuf>, Error> {
        let folder = match self.origin(key) {
            Some(Origin::File(file)) => file.parent(),
            _ => None,
        };
        Ok(self.get::<String>(key)?.map(|path| folder.unwrap_or("".as_ref()).join(path)))
    }

    /// Either `key` or `key_file`, whichever a higher layer sets. One of them is required.
    pub fn secret(&self, key: &str) -> Result<Secret, Error> {
        let file_key = format!("{key}_file");
        let layer = |key| self.entry(key).map(|entry| entry.layer);
        match layer(key).cmp(&layer(&file_key)) {
            std::cmp::Ordering::Greater => self.list(key).map(Secret::Values),
            std::cmp::Ordering::Less => {
                let path = self.path(&file_key)?.unwrap_or_default();
                if file::read(&self.describe(&file_key), &path)?.trim().is_empty() {
                    return Err(self.invalid(&file_key, "that file is empty"));
                }
                Ok(Secret::File(path))
            }
            std::cmp::Ordering::Equal if layer(key).is_none() => Err(self.missing(key)),
            std::cmp::Ordering::Equal => {
                let (one, other) = (self.describe(key), self.describe(&file_key));
                Err(Error::usage(format!("both {one} and {other} are set"))
                    .with_fix("keep one of them"))
            }
        }
    }

    /// Where the key's value came from.
    pub fn origin(&self, key: &str) -> Option<&'a Origin> {
        self.entry(key).map(|entry| &entry.origin)
    }

    /// An error that gives the key, its masked value, its origin and then `cause`.
    pub fn invalid(&self, key: &str, cause: impl Display) -> Error {
        match self.find(key) {
            Some((path, Entry { value, origin, .. })) => {
                let value = match value {
                    Value::Text(_) => format!("\"{}\"", value.masked()),
                    Value::Unquoted(_) => value.masked(),
                    Value::List(_) => format!("[{}]", value.masked()),
                };
                Error::usage(format!("{} = {value} ({origin}): {cause}", dotted(&path)))
            }
            None => Error::usage(format!("{}: {cause}", self.describe(key))),
        }
    }

    /// An error for a value that an adapter refused. It leaves the value out, since a URI that
    /// cannot be parsed cannot be masked with certainty.
    pub fn refused(&self, key: &str, fault: &Fault) -> Error {
        Error::usage(format!("{}: {}", self.describe(key), fault.message())).with_fix_of(fault)
    }

    /// An error that says how to set the key.
    pub fn missing(&self, key: &str) -> Error {
        let path = self.paths(key).next().unwrap_or_default();
        let name = dotted(&path);
        let known = self.config.keys.iter().find(|known| known.name == name);
        let prefixed = || format!("{}_{}", self.config.prefix, path.join("__").to_uppercase());
        let variable = known.and_then(|key| key.variable).map_or_else(prefixed, str::to_owned);
        let flag = known.and_then(|key| key.flag).map(|flag| format!("pass {flag}, "));
        let problem = match self.find(key) {
            Some(_) => format!("{} is empty", self.describe(key)),
            None => format!("{name} is not set"),
        };
        Error::usage(problem).with_fix(format!(
            "{}set the variable {variable}, or set the key in a --config file",
            flag.unwrap_or_default()
        ))
    }

    fn expected(&self, key: &str, expected: &str) -> Error {
        self.invalid(key, format_args!("it must be {expected}"))
    }

    fn describe(&self, key: &str) -> String {
        match self.find(key) {
            Some((path, entry)) => format!("{} ({})", dotted(&path), entry.origin),
            None => dotted(&self.paths(key).next().unwrap_or_default()),
        }
    }

    fn paths(&self, key: &str) -> impl Iterator<Item = Path> {
        self.tables.iter().map(move |table| [table.clone(), split(key)].concat())
    }

    fn find(&self, key: &str) -> Option<(Path, &'a Entry)> {
        self.paths(key).find_map(|path| self.config.entries.get(&path).map(|entry| (path, entry)))
    }

    fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.find(key).map(|(_, entry)| entry).filter(|entry| !entry.value.is_empty())
    }
}
