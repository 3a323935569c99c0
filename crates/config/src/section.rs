//! The merged config, and typed access to its tables with errors that name the key and its origin.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::PathBuf;

use config::{Value, ValueKind};
use dispatcher_core::Fault;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_aux::serde_introspection::serde_introspect;

use crate::declared::Declared;
use crate::keys::Keys;
use crate::tree::{self, Path, dotted, split};
use crate::value::{Error, ValueDeserializer};

/// The merged layers. It holds known keys only.
#[derive(Clone, Default)]
pub struct Config {
    pub(crate) root: Value,
    /// The keys that the program accepts, in the order of their declaration.
    pub(crate) declared: Vec<(Path, Declared)>,
    /// For each key, the number of the last layer that set it.
    pub(crate) layers: HashMap<Path, usize>,
    pub(crate) named: Vec<NamedTables>,
    /// The files and folders that it was read from.
    pub(crate) paths: Vec<PathBuf>,
    pub(crate) prefix: Option<&'static str>,
    pub(crate) flags: Vec<Flag>,
}

/// The tables `[parent.NAME]`.
#[derive(Clone, Copy)]
pub(crate) struct NamedTables {
    pub(crate) parent: &'static str,
    /// The table whose keys they take, and which holds their defaults.
    pub(crate) defaults: &'static str,
    /// Further keys, each a list, with their descriptions.
    pub(crate) lists: &'static [(&'static str, &'static str)],
}

/// A command-line flag that sets a key.
#[derive(Clone)]
pub struct Flag {
    /// Such as `--database`.
    pub name: &'static str,
    /// A variable without the program's prefix that sets the key too, such as `DATABASE`.
    pub variable: Option<&'static str>,
    /// Such as `feed.database`.
    pub key: &'static str,
    /// What the command line gave.
    pub value: Option<String>,
}

/// One value as it may be shown, with its secrets masked.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Row {
    /// The dotted key.
    pub key: String,
    /// The value. The items of a list are joined by commas.
    pub value: String,
    /// Such as `default`, `file dispatcher.toml` or `variable TENANT`.
    pub origin: String,
}

/// One table of a [`Config`]. An empty value counts as unset, and overrides the values of lower
/// layers.
pub struct Section<'a> {
    config: &'a Config,
    /// Searched in order.
    tables: Vec<Path>,
}

impl Config {
    /// The table with this dotted name. The empty name gives the keys that are in no table.
    pub fn section(&self, name: &str) -> Section<'_> {
        Section { config: self, tables: vec![split(name)] }
    }

    /// Each [named table](crate::Layers::named_tables) of `parent`, sorted, with the table of defaults
    /// below it.
    pub fn named_sections(&self, parent: &str) -> Vec<(&str, Section<'_>)> {
        let Some(named) = self.named_under(parent) else { return Vec::new() };
        let tables =
            |name: &str| vec![vec![parent.to_owned(), name.to_owned()], split(named.defaults)];
        self.table_names(parent)
            .into_iter()
            .map(|name| (name, Section { config: self, tables: tables(name) }))
            .collect()
    }

    /// The files and folders that it was read from.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub(crate) fn named_under(&self, parent: &str) -> Option<NamedTables> {
        self.named.iter().copied().find(|named| named.parent == parent)
    }

    /// Every value, sorted by key.
    pub fn rows(&self) -> Vec<Row> {
        let leaves = tree::table(&self.root).into_iter().flat_map(|root| tree::leaves(&[], root));
        let values = leaves.filter(|(_, value)| tree::table(value).is_none());
        let row = |(path, value): (Path, Value)| Row {
            key: dotted(&path),
            value: tree::masked(&value),
            origin: value.origin().unwrap_or_default().to_owned(),
        };
        values.map(row).collect()
    }

    /// The shortest variable that sets the key, if the program reads variables.
    pub(crate) fn variable_of(&self, path: &[String]) -> Option<String> {
        let prefixed = || Some(format!("{}_{}", self.prefix?, path.join("__").to_uppercase()));
        self.flag_of(path).and_then(|flag| flag.variable).map(str::to_owned).or_else(prefixed)
    }

    fn flag_of(&self, path: &[String]) -> Option<&Flag> {
        self.flags.iter().find(|flag| split(flag.key) == path)
    }

    pub(crate) fn table_names(&self, parent: &str) -> Vec<&str> {
        let parent = tree::get(&self.root, &split(parent)).and_then(tree::table);
        let mut names: Vec<_> =
            parent.into_iter().flatten().map(|(name, _)| name.as_str()).collect();
        names.sort_unstable();
        names
    }
}

impl<'a> Section<'a> {
    /// The keys that are fields of `T`.
    pub fn read<T: Keys>(&self) -> Result<T, Fault> {
        let current = Cell::new("");
        let values = serde_introspect::<T>().iter().filter_map(|key| {
            current.set(key);
            Some((*key, ValueDeserializer(self.value(key)?)))
        });
        T::deserialize(MapDeserializer::new(values)).map_err(|error| match error {
            Error::Missing(key) => self.missing(key),
            Error::Invalid(cause) => self.invalid(current.get(), cause),
        })
    }

    /// The table of this name within the section.
    pub fn table(&self, name: &str) -> Self {
        let tables = self.tables.iter().map(|table| [table.clone(), split(name)].concat());
        Self { config: self.config, tables: tables.collect() }
    }

    /// Hands each entry of the [map](crate::Layers::map) `name` to `add`, in the order of their
    /// names. An error names the entry.
    pub fn map<T: DeserializeOwned, A, E: Display>(
        &self,
        name: &str,
        empty: A,
        add: impl Fn(A, &str, T) -> Result<A, E>,
    ) -> Result<A, Fault> {
        let mut entries = BTreeMap::new();
        for path in self.table(name).tables.into_iter().rev() {
            let members = tree::get(&self.config.root, &path).and_then(tree::table);
            for (name, value) in members.into_iter().flatten() {
                entries.insert(name, ([&path, std::slice::from_ref(name)].concat(), value));
            }
        }
        entries.retain(|_, (_, value)| !tree::text(value).is_empty());
        entries.into_iter().try_fold(empty, |all, (name, (path, value))| {
            let read = T::deserialize(ValueDeserializer(value));
            let read = read.map_err(|cause| invalid_value(&path, value, cause))?;
            add(all, name, read).map_err(|cause| invalid_value(&path, value, cause))
        })
    }

    /// The text of each key that is set, also in the tables within the section. It is for comparing
    /// two sections, and not for showing: no secret is masked.
    pub fn texts(&self) -> BTreeMap<String, String> {
        let mut texts =
            BTreeMap::from_iter(self.leaves().map(|(key, _, value)| (key, tree::text(&value))));
        texts.retain(|_, text| !text.is_empty());
        texts
    }

    /// Hands `read` a copy of the section that has other texts for some keys. Each keeps its origin.
    /// The keys are spelt as in [`texts`](Self::texts).
    pub fn with_texts<T>(
        &self,
        texts: &BTreeMap<String, String>,
        read: impl FnOnce(&Section) -> T,
    ) -> T {
        let mut config = self.config.clone();
        let known =
            BTreeMap::from_iter(self.leaves().map(|(key, path, value)| (key, (path, value))));
        for (key, text) in texts {
            let (path, origin) = match known.get(key) {
                Some((path, value)) => (path.clone(), value.origin().unwrap_or_default()),
                None => (split(key), "default"),
            };
            let value = Value::new(Some(&origin.to_owned()), text.as_str());
            tree::set(&mut config.root, &[self.tables[0].clone(), path].concat(), value);
        }
        read(&Section { config: &config, tables: self.tables.clone() })
    }

    /// The whole config, for the keys of other tables.
    pub fn config(&self) -> &'a Config {
        self.config
    }

    /// Where the key's value came from, if it has one. See [`Row::origin`].
    pub fn origin(&self, key: &str) -> Option<&'a str> {
        self.value(key)?.origin()
    }

    /// An error that gives the key, its masked value, its origin and then `cause`.
    pub fn invalid(&self, key: &str, cause: impl Display) -> Fault {
        let (path, Some(value)) = self.find(key) else {
            return Fault::config(format!("{}: {cause}", self.describe(key)));
        };
        invalid_value(&path, value, cause)
    }

    /// An error for a value that an adapter refused. It leaves the value out, since a URI that
    /// cannot be parsed cannot be masked with certainty.
    pub fn refused(&self, key: &str, fault: impl Into<Fault>) -> Fault {
        let fault: Fault = fault.into();
        let mut cause = fault.message().to_owned();
        // A URI is easily given where the path of its file belongs.
        if let Some(value) = self.value(key) {
            cause = cause.replace(&tree::text(value), &tree::masked(value));
        }
        let fix = fault.fix().or(key
            .ends_with("_file")
            .then_some("check the path, the content, and who may read the file"));
        fix.into_iter().fold(Fault::config(cause).with_context(self.describe(key)), Fault::with_fix)
    }

    /// Of two keys that exclude each other, returns the key that the higher layer sets. It fails if
    /// neither is set, or if one layer sets both.
    pub fn either<'k>(&self, one: &'k str, other: &'k str) -> Result<&'k str, Fault> {
        let layer = |key| self.value(key).and(self.config.layers.get(&self.find(key).0));
        match (layer(one), layer(other)) {
            (None, None) => Err(self.missing(one)),
            (first, second) if first != second => Ok(if first > second { one } else { other }),
            _ => {
                let (one, other) = (self.describe(one), self.describe(other));
                Err(Fault::config(format!("both {one} and {other} are set"))
                    .with_fix("keep one of them"))
            }
        }
    }

    /// An error that says how to set the key.
    pub fn missing(&self, key: &str) -> Fault {
        let path = [self.tables[0].clone(), split(key)].concat();
        let problem = if self.find(key).1.is_some() { "is empty" } else { "is not set" };
        let flag = self.config.flag_of(&path);
        let pass = flag.map(|flag| format!("pass {}, ", flag.name)).unwrap_or_default();
        let fix = match self.config.variable_of(&path) {
            Some(variable) => {
                format!("{pass}set the variable {variable}, or set the key in a --config file")
            }
            None => "set the key in the config".to_owned(),
        };
        Fault::config(format!("{} {problem}", self.describe(key))).with_fix(fix)
    }

    /// Each value with its key, as text and in parts. One that overrides another comes after it.
    fn leaves(&self) -> impl Iterator<Item = (String, Path, Value)> {
        let tables = self.tables.iter().rev();
        let tables = tables.filter_map(|path| tree::table(tree::get(&self.config.root, path)?));
        let leaves = tables.flat_map(|members| tree::leaves(&[], members));
        let values = leaves.filter(|(_, value)| tree::table(value).is_none());
        values.map(|(path, value)| (dotted(&path), path, value))
    }

    fn describe(&self, key: &str) -> String {
        let (path, value) = self.find(key);
        let origin = value.and_then(Value::origin).map(|origin| format!(" ({origin})"));
        dotted(&path) + &origin.unwrap_or_default()
    }

    /// The key in the first table that has it, or else in the first table.
    fn find(&self, key: &str) -> (Path, Option<&'a Value>) {
        let path = |table: &Path| [table.clone(), split(key)].concat();
        let mut found = self
            .tables
            .iter()
            .map(path)
            .filter_map(|path| Some((tree::get(&self.config.root, &path)?, path)));
        found
            .next()
            .map_or_else(|| (path(&self.tables[0]), None), |(value, path)| (path, Some(value)))
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        self.find(key).1.filter(|value| match &value.kind {
            ValueKind::Array(items) => !items.is_empty(),
            _ => !tree::text(value).is_empty(),
        })
    }
}

fn invalid_value(path: &[String], value: &Value, cause: impl Display) -> Fault {
    let shown = match value.kind {
        ValueKind::String(_) => format!("\"{}\"", tree::masked(value)),
        ValueKind::Array(_) => format!("[{}]", tree::masked(value)),
        _ => tree::masked(value),
    };
    let (key, origin) = (dotted(path), value.origin().unwrap_or_default());
    Fault::config(format!("{key} = {shown} ({origin}): {cause}"))
}
