//! Stacks the sources of config, and refuses the keys that the program does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use config::{Map, ValueKind};

use super::{Config, Entry, Key, Origin, Path, Value, dotted, file, fold, split};
use crate::Error;

/// Builds a [`Config`]. Each call adds layers above the earlier ones.
pub struct Layers {
    config: Config,
    environment: BTreeMap<String, OsString>,
    layer: usize,
}

impl Layers {
    /// Starts with the defaults. `prefix`, such as `DISPATCHERD`, begins the program's variables.
    pub fn new(prefix: &'static str, keys: impl IntoIterator<Item = Key>) -> Self {
        let keys: Vec<Key> = keys.into_iter().collect();
        let defaults = keys.iter().filter_map(|key| {
            let value = Value::text(key.default?);
            Some((split(&key.name), Entry { value, origin: Origin::Default, layer: 0 }))
        });
        let config = Config { prefix, entries: defaults.collect(), keys, named: BTreeSet::new() };
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .filter(|(_, value)| !value.to_string_lossy().chars().all(file::is_blank))
            .collect();
        Self { config, environment, layer: 0 }
    }

    /// Adds files and folders in order or, with none, the one that `PREFIX_CONFIG` names.
    pub fn files(mut self, paths: &[PathBuf]) -> Result<Self, Error> {
        let from_variable = self.variable(&format!("{}_CONFIG", self.config.prefix))?;
        let from_variable = from_variable.filter(|_| paths.is_empty()).map(|p| p.trim().into());
        for path in paths.iter().chain(&from_variable) {
            for path in file::expand(path)? {
                self.layer += 1;
                self.add_table(&[], file::parse(&path)?, &Origin::File(path))?;
            }
        }
        Ok(self)
    }

    /// Adds the keys' own variables, and above them `PREFIX_SECTION__KEY` for any key.
    pub fn variables(mut self) -> Result<Self, Error> {
        self.layer += 1;
        for key in self.config.keys.clone() {
            let Some(name) = key.variable else { continue };
            if let Some(text) = self.variable(name)? {
                self.set(split(&key.name), Value::text(&text), Origin::Variable(name.to_owned()));
            }
        }
        self.layer += 1;
        let prefix = format!("{}_", self.config.prefix);
        for name in self.environment.keys().cloned().collect::<Vec<_>>() {
            // Kubernetes injects names such as PREFIX_PORT for a service of the program's name.
            let Some(key) = name.strip_prefix(&prefix).filter(|_| name.contains("__")) else {
                continue;
            };
            let path = self.path_of_variable(key);
            let value = Value::text(&self.variable(&name)?.unwrap_or_default());
            self.add(path, value, Origin::Variable(name))?;
        }
        Ok(self)
    }

    /// Adds the flags that were given, each by the name that its [`Key`] has for it.
    #[must_use]
    pub fn flags<'a>(
        mut self,
        flags: impl IntoIterator<Item = (&'static str, Option<&'a str>)>,
    ) -> Self {
        self.layer += 1;
        for (flag, text) in flags {
            let key = self.config.keys.iter().find(|key| key.flag == Some(flag));
            debug_assert!(key.is_some(), "no key has the flag {flag}");
            if let (Some(key), Some(text)) = (key, text) {
                self.set(split(&key.name), Value::text(text), Origin::Flag(flag));
            }
        }
        self
    }

    /// The merged result.
    pub fn finish(self) -> Config {
        self.config
    }

    fn variable(&self, name: &str) -> Result<Option<String>, Error> {
        let text = self.environment.get(name).map(|value| value.clone().into_string());
        text.transpose().map_err(|_| Error::usage(format!("the variable {name} is not UTF-8")))
    }

    /// Variables cannot spell case or `-`, so `FEEDS__ACME_EU` finds `[feeds.Acme-eu]`.
    fn path_of_variable(&self, key: &str) -> Path {
        let mut path: Path = key.to_lowercase().split("__").map(str::to_owned).collect();
        let alike = |table: &&Path| {
            table.len() < path.len() && table.iter().zip(&path).all(|(a, b)| fold(a) == fold(b))
        };
        if !self.config.named.iter().any(|table| path.starts_with(table))
            && let Some(table) = self.config.named.iter().find(alike)
        {
            path[..table.len()].clone_from_slice(table);
        }
        path
    }

    fn add_table(
        &mut self,
        parent: &[String],
        table: Map<String, config::Value>,
        origin: &Origin,
    ) -> Result<(), Error> {
        for (name, value) in table.into_iter().collect::<BTreeMap<_, _>>() {
            let path = [parent, &[name]].concat();
            match value.kind {
                ValueKind::Table(table) if table.is_empty() => {
                    if !self.is_table(&path) {
                        return Err(self.unknown(&path, origin));
                    }
                    self.note_names(&path);
                }
                ValueKind::Table(table) => self.add_table(&path, table, origin)?,
                kind => self.add(path, Value::from(kind), origin.clone())?,
            }
        }
        Ok(())
    }

    fn add(&mut self, path: Path, value: Value, origin: Origin) -> Result<(), Error> {
        if !self.spelled_like(&path).any(|known| known == path) {
            return Err(self.unknown(&path, &origin));
        }
        self.note_names(&path);
        self.set(path, value, origin);
        Ok(())
    }

    fn set(&mut self, path: Path, value: Value, origin: Origin) {
        self.config.entries.insert(path, Entry { value, origin, layer: self.layer });
    }

    fn note_names(&mut self, path: &[String]) {
        for pattern in self.config.keys.iter().map(|key| split(&key.name)) {
            if let Some(star) = pattern.iter().position(|part| part == "*")
                && path.len() > star
                && path[..star] == pattern[..star]
            {
                self.config.named.insert(path[..=star].to_vec());
                return;
            }
        }
    }

    /// The known keys, with each `*` replaced by what `path` has in its place.
    fn spelled_like(&self, path: &[String]) -> impl Iterator<Item = Path> {
        self.config.keys.iter().map(move |key| {
            let part = |(at, part): (usize, &str)| match path.get(at) {
                Some(name) if part == "*" => name.clone(),
                _ => part.to_owned(),
            };
            key.name.split('.').enumerate().map(part).collect()
        })
    }

    fn is_table(&self, path: &[String]) -> bool {
        self.spelled_like(path).any(|known| known.len() > path.len() && known.starts_with(path))
    }

    fn unknown(&self, path: &[String], origin: &Origin) -> Error {
        let key = dotted(path);
        if self.is_table(path) {
            return Error::usage(format!("{key} ({origin}) is a section, not a value"))
                .with_fix(format!("write [{key}] on a line of its own, and its keys below"));
        }
        let leaf = |path: &[String]| fold(path.last().map_or("", String::as_str));
        let likeness = |known: &Path| {
            let alike = strsim::normalized_damerau_levenshtein;
            // The last part weighs most, which finds a right key in the wrong section.
            alike(&fold(&key), &fold(&dotted(known))) + 1.5 * alike(&leaf(path), &leaf(known))
        };
        let plausible = |known: &Path| {
            let exact = self.config.keys.iter().any(|key| split(&key.name) == *known);
            !known.iter().any(|part| part == "*") && (exact || path.len() >= known.len())
        };
        let scored = self.spelled_like(path).filter(plausible).map(|key| (likeness(&key), key));
        let error = Error::usage(format!("unknown key {key} ({origin})"));
        match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, nearest)) => {
                error.with_fix(format!("the nearest known key is {}", dotted(&nearest)))
            }
            None => error,
        }
    }
}
