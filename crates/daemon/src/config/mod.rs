//! Config from files, variables and flags, in which every value remembers where it came from.

mod file;
mod layers;
mod section;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

pub use layers::Layers;
pub use section::{Secret, Section};
use value::Value;
pub use value::{FromConfig, Size};

/// The merged layers. It holds known keys only.
pub struct Config {
    prefix: &'static str,
    keys: Vec<Key>,
    entries: BTreeMap<Path, Entry>,
    /// The tables that a `*` stands for, which count even when they are empty.
    named: BTreeSet<Path>,
}

/// A key that a program knows.
#[derive(Clone, Debug)]
pub struct Key {
    name: String,
    default: Option<&'static str>,
    flag: Option<&'static str>,
    variable: Option<&'static str>,
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The program's own default.
    Default,
    /// A config file.
    File(PathBuf),
    /// An environment variable.
    Variable(String),
    /// A command-line flag.
    Flag(&'static str),
}

/// One value as it may be shown, with its secrets masked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The dotted key.
    pub key: String,
    /// The value; the items of a list are joined by commas.
    pub value: String,
    /// Where it came from.
    pub origin: Origin,
}

type Path = Vec<String>;

struct Entry {
    value: Value,
    origin: Origin,
    layer: usize,
}

impl Config {
    /// The keys of a top-level table; `""` is the top level itself.
    pub fn section(&self, name: &str) -> Section<'_> {
        Section::new(self, vec![split(name)])
    }

    /// Each table `[parent.NAME]`, with `[defaults]` showing through where it has no key.
    pub fn named_sections(&self, parent: &str, defaults: &str) -> Vec<(&str, Section<'_>)> {
        let tables = self.named.iter().filter_map(|path| match path.as_slice() {
            [first, name] if first == parent => Some((name.as_str(), path)),
            _ => None,
        });
        tables
            .map(|(name, path)| (name, Section::new(self, vec![path.clone(), split(defaults)])))
            .collect()
    }

    /// Every value, sorted by key.
    pub fn rows(&self) -> Vec<Row> {
        let row = |(path, entry): (&Path, &Entry)| Row {
            key: dotted(path),
            value: entry.value.masked(),
            origin: entry.origin.clone(),
        };
        self.entries.iter().map(row).collect()
    }
}

impl Key {
    /// A dotted name such as `lease.ttl`. A `*`, as in `feeds.*.tenant`, is any table's name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), default: None, flag: None, variable: None }
    }

    /// The value, as a user would write it, when no layer has one.
    #[must_use]
    pub fn default(self, value: &'static str) -> Self {
        Self { default: Some(value), ..self }
    }

    /// The flag that sets it, such as `--database`.
    #[must_use]
    pub fn flag(self, flag: &'static str) -> Self {
        Self { flag: Some(flag), ..self }
    }

    /// A variable without the program's prefix that sets it, such as `DATABASE`.
    #[must_use]
    pub fn variable(self, variable: &'static str) -> Self {
        Self { variable: Some(variable), ..self }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path) => write!(f, "file {}", path.display()),
            Self::Variable(name) => write!(f, "variable {name}"),
            Self::Flag(name) => write!(f, "flag {name}"),
        }
    }
}

fn split(key: &str) -> Path {
    key.split('.').filter(|part| !part.is_empty()).map(str::to_owned).collect()
}

/// The key as TOML spells it.
fn dotted(path: &[String]) -> String {
    let bare = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    let spell = |part: &String| {
        if !part.is_empty() && part.chars().all(bare) {
            part.clone()
        } else {
            format!("{:?}", crate::mask(part))
        }
    };
    path.iter().map(spell).collect::<Vec<_>>().join(".")
}

/// The form in which names that differ only in case, `-` and `_` are equal.
fn fold(name: &str) -> String {
    name.chars().filter(|c| !matches!(c, '-' | '_')).flat_map(char::to_lowercase).collect()
}
