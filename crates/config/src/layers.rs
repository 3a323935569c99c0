//! Stacks the sources of config, and refuses the keys that the program does not know.

use std::collections::BTreeSet;
use std::path::PathBuf;

use config::{Value, ValueKind};
use dispatcher_core::Fault;

use crate::declared::{self, Declared, Kind};
use crate::keys::Keys;
use crate::section::{Config, Flag, NamedTables};
use crate::tree::{self, Path, dotted, fold, split};
use crate::{file, literal};

/// Builds a [`Config`]. Declare the tables first. Each later call adds layers above the earlier.
#[derive(Default)]
pub struct Layers {
    config: Config,
    layer: usize,
}

impl Layers {
    /// Declares the fields of `T` as keys of the table `name`, with their defaults. Several types
    /// can share a table.
    #[must_use]
    pub fn table<T: Keys>(mut self, name: &str) -> Self {
        for (key, text) in T::DEFAULTS {
            let (path, value) = entry(&format!("{name}.{key}"), text, "default".to_owned());
            tree::set(&mut self.config.root, &path, value);
        }
        for (key, declared) in declared::keys_of::<T>() {
            self.declare(split(&format!("{name}.{key}")), declared);
        }
        self
    }

    /// Declares a table of texts whose names the user chooses. See [`Section::map`](crate::Section::map).
    #[must_use]
    pub fn map(mut self, name: &str, description: &'static str) -> Self {
        let description = Some(description);
        self.declare(split(name), Declared { kind: Kind::Map, default: None, description });
        self
    }

    /// Accepts dotted keys that nothing reads.
    #[must_use]
    pub fn allow(mut self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        keys.into_iter().for_each(|key| self.declare(split(key.as_ref()), Declared::default()));
        self
    }

    /// Gives each table `[parent.NAME]` the keys of `[defaults]`, and the keys `lists`, which come
    /// with their descriptions. See [`Config::named_sections`].
    #[must_use]
    pub fn named_tables(
        mut self,
        parent: &'static str,
        defaults: &'static str,
        lists: &'static [(&'static str, &'static str)],
    ) -> Self {
        self.config.named.push(NamedTables { parent, defaults, lists });
        self
    }

    /// Adds files, and the `*.toml` files of folders, in order. A key whose name ends in `_file`
    /// is a path, which starts from its file's folder.
    pub fn files(mut self, paths: &[PathBuf]) -> Result<Self, Fault> {
        self.config.paths.extend_from_slice(paths);
        for path in paths {
            for path in file::expand(path)? {
                let mut layer = tree::leaves(&[], &file::parse(&path)?);
                for (key, value) in &mut layer {
                    let name = tree::text(value);
                    if let (ValueKind::String(text), Some(folder)) =
                        (&mut value.kind, path.parent())
                        && dotted(key).ends_with("_file")
                        && !name.is_empty()
                        && !self.is_map(&key[..key.len() - 1])
                    {
                        *text = folder.join(name).to_string_lossy().into_owned();
                    }
                }
                self.add(layer)?;
            }
        }
        Ok(self)
    }

    /// Adds a program's layers: `files` or, with none, the one in `PREFIX_CONFIG`; the flags'
    /// variables; `PREFIX_SECTION__KEY` for any key; and the flags.
    pub fn program(
        self,
        prefix: &'static str,
        files: &[PathBuf],
        flags: Vec<Flag>,
    ) -> Result<Self, Fault> {
        let name = format!("{prefix}_CONFIG");
        let named = variable(&name)?.filter(|_| files.is_empty());
        let origin = format!("variable {name}");
        literal::refuse_shell_syntax(named.iter().map(|path| (origin.as_str(), path.clone())))?;
        let named = named.map(|path| [path.trim().into()]);
        let mut this = self.files(named.as_ref().map_or(files, |path| path))?;
        let last_file = this.layer;

        let mut layer = Vec::new();
        for (key, name) in flags.iter().filter_map(|flag| Some((flag.key, flag.variable?))) {
            layer.extend(variable(name)?.map(|text| entry(key, &text, format!("variable {name}"))));
        }
        this.add(layer)?;

        let mut layer = Vec::new();
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        // Kubernetes injects names such as PREFIX_PORT for a service of the program's name.
        for name in names.filter(|name| name.contains("__")).collect::<BTreeSet<_>>() {
            let Some(key) = name.strip_prefix(&format!("{prefix}_")) else { continue };
            let Some(text) = variable(&name)? else { continue };
            layer.push((
                this.path_of_variable(key),
                Value::new(Some(&format!("variable {name}")), text),
            ));
        }
        this.add(layer)?;

        let given = |flag: &Flag| {
            Some(entry(flag.key, flag.value.as_ref()?, format!("flag {}", flag.name)))
        };
        this.add(flags.iter().filter_map(given).collect())?;

        let Config { root, layers, .. } = &this.config;
        let typed = layers.iter().filter(|(_, layer)| **layer > last_file);
        let typed = typed.filter_map(|(path, _)| tree::get(root, path));
        literal::refuse_shell_syntax(
            typed.map(|value| (value.origin().unwrap_or_default(), tree::text(value))),
        )?;
        (this.config.prefix, this.config.flags) = (Some(prefix), flags);
        Ok(this)
    }

    /// Adds values of dotted keys that the program itself has chosen. `origin` says how.
    pub fn values(mut self, origin: &str, values: &[(&str, String)]) -> Result<Self, Fault> {
        self.add(values.iter().map(|(key, text)| entry(key, text, origin.to_owned())).collect())?;
        Ok(self)
    }

    /// The merged result.
    pub fn finish(self) -> Config {
        self.config
    }

    /// A key can be declared more than once. A declaration with a description replaces an earlier
    /// declaration, and any declaration replaces one of an unknown kind.
    fn declare(&mut self, path: Path, key: Declared) {
        let declared = &mut self.config.declared;
        declared.retain(|(known, _)| *known != path || key.description.is_none());
        match declared.iter_mut().find(|(known, _)| *known == path) {
            Some((_, known)) if known.kind == Kind::Unknown => *known = key,
            Some(_) => {}
            None => declared.push((path, key)),
        }
    }

    fn add(&mut self, layer: Vec<(Path, Value)>) -> Result<(), Fault> {
        self.layer += 1;
        for (path, value) in layer {
            self.check_key(&path, &value)?;
            tree::set(&mut self.config.root, &path, value);
            self.config.layers.insert(path, self.layer);
        }
        Ok(())
    }

    /// Variables cannot spell case or `-`, so `FEEDS__ACME_EU` finds `[feeds.Acme-eu]`.
    fn path_of_variable(&self, key: &str) -> Path {
        let mut path: Path = key.to_lowercase().split("__").map(str::to_owned).collect();
        let named = self.config.named_under(&path[0]);
        let names = named.map(|named| self.config.table_names(named.parent)).unwrap_or_default();
        if let [_, name, _, ..] = path.as_mut_slice()
            && !names.contains(&name.as_str())
            && let Some(known) = names.iter().find(|known| fold(known) == fold(name))
        {
            *name = (*known).to_owned();
        }
        path
    }

    /// Whether `path` is a [map](Self::map), in its own table or in a named table.
    fn is_map(&self, path: &[String]) -> bool {
        let named = path.first().and_then(|first| self.config.named_under(first));
        let path = match (named, path) {
            (Some(named), [_, _, rest @ ..]) => [&split(named.defaults), rest].concat(),
            _ => path.to_vec(),
        };
        self.config.declared.iter().any(|(known, key)| key.kind == Kind::Map && *known == path)
    }

    fn check_key(&self, path: &[String], value: &Value) -> Result<(), Fault> {
        let keys = || self.config.declared.iter().map(|(key, _)| key);
        let mut known: Vec<Path> = keys().cloned().collect();
        known.sort();
        for &NamedTables { parent, defaults, lists } in &self.config.named {
            // `[feed.outbox]` is a known table, so `[feeds.outbox]` must not be suggested for it.
            let is_known_table = path.len() > 2 && keys().any(|key| key.starts_with(&path[..2]));
            let name = path.get(1).filter(|_| path.len() > 2 || path[0] == parent);
            let table = [parent.to_owned(), name.map_or("NAME", String::as_str).to_owned()];
            let named = keys().filter(|key| key[0] == defaults && !is_known_table);
            known.extend(named.map(|key| [&table, &key[1..]].concat()));
            known.extend(lists.iter().map(|(key, _)| [&table[..], &split(key)].concat()));
        }
        let is_entry = path.split_last().is_some_and(|(_, table)| self.is_map(table));
        let is_key = is_entry || !self.is_map(path) && known.iter().any(|key| key == path);
        let is_section = !is_key && known.iter().any(|key| key.starts_with(path));
        let is_known = if tree::table(value).is_some() { is_section } else { is_key };
        if is_known {
            return Ok(());
        }
        let (key, origin) = (dotted(path), value.origin().unwrap_or_default());
        if is_section {
            return Err(Fault::config(format!("{key} ({origin}) is a section, not a value"))
                .with_fix(format!("write [{key}] on a line of its own, and its keys below")));
        }
        if (1..path.len()).any(|length| self.is_map(&path[..length])) {
            return Err(Fault::config(format!("{key} ({origin}) is nested too deeply"))
                .with_fix("put a name that has dots in quotes, as in \"app.name\" = \"shop\""));
        }
        if let Some(parent) =
            known.iter().find(|key| path.len() > key.len() && path.starts_with(key))
        {
            return Err(Fault::config(format!(
                "{} ({origin}) takes a value, not a table",
                dotted(parent)
            ))
            .with_fix(
                "write a list as [\"a\", \"b\"], and JSON as text in single quotes: '{\"a\": 1}'",
            ));
        }
        let maps = self.config.declared.iter().filter(|(_, key)| key.kind == Kind::Map);
        for (map, name) in maps.filter_map(|(map, _)| Some((map, map.last()?))) {
            if path.iter().any(|part| strsim::damerau_levenshtein(&fold(part), name) <= 1) {
                return Err(Fault::config(format!("unknown key {key} ({origin})"))
                    .with_fix(format!("the nearest known table is [{}]", dotted(map))));
            }
        }
        let leaf = |path: &[String]| fold(path.last().map_or("", String::as_str));
        let likeness = |known: &Path| {
            let alike = strsim::normalized_damerau_levenshtein;
            // The last part weighs most, which finds a right key in the wrong section.
            alike(&fold(&key), &fold(&dotted(known))) + 1.5 * alike(&leaf(path), &leaf(known))
        };
        let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let fix = nearest.map(|nearest| format!("the nearest known key is {}", dotted(nearest)));
        Err(fix
            .into_iter()
            .fold(Fault::config(format!("unknown key {key} ({origin})")), Fault::with_fix))
    }
}

fn entry(key: &str, text: &str, origin: String) -> (Path, Value) {
    (split(key), Value::new(Some(&origin), text))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Result<Option<String>, Fault> {
    let text = std::env::var_os(name).map(|text| text.into_string()).transpose();
    let text = text.map_err(|_| {
        Fault::config(format!("the variable {name} is not UTF-8"))
            .with_fix("set it to UTF-8 text, or unset it")
    })?;
    Ok(text.filter(|text| !text.chars().all(tree::is_blank)))
}
