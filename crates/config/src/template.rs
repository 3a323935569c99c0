//! Writes a config as a commented file.

use std::collections::BTreeMap;
use std::fmt::Write;

use toml_writer::{ToTomlKey, ToTomlValue};

use crate::declared::{Declared, Kind};
use crate::mask::mask;
use crate::section::Config;
use crate::tree::{self, dotted, fold};

/// A config as the text of a file.
#[derive(Debug)]
#[non_exhaustive]
pub struct Template {
    /// TOML, in which each key follows its description.
    pub text: String,
    /// The keys that were left out because they hold a secret, each with the variable that sets it.
    pub secrets: Vec<(String, String)>,
}

impl Config {
    /// A file with each value that is not a default, and with the `offered` keys as comments. It has
    /// no secret and no named table.
    pub fn template(&self, offered: &[&str]) -> Template {
        let (mut tables, mut secrets) = (BTreeMap::<String, [String; 2]>::new(), Vec::new());
        for (path, key) in &self.declared {
            let Some((name, table)) = path.split_last() else { continue };
            if let Some(entries) = tree::get(&self.root, path).and_then(tree::table) {
                let [set, _] = tables.entry(dotted(path)).or_default();
                for (name, value) in BTreeMap::from_iter(entries) {
                    let value = tree::text(value).to_toml_value();
                    let _ = writeln!(set, "{} = {value}\n", name.to_toml_key());
                }
                continue;
            }
            let value = tree::get(&self.root, path).filter(|_| self.layers.contains_key(path));
            let line = match value.map(tree::text).filter(|text| !text.is_empty()) {
                Some(text) if (name == "uri" || text.contains("://")) && mask(&text) != text => {
                    let variable = self.variable_of(path).unwrap_or_default();
                    secrets.push((dotted(path), variable.clone()));
                    format!(
                        "# It holds a password, so set the variable {variable}.\n#{name} = \"\""
                    )
                }
                Some(text) => format!("{name} = {}", literal(name, key, &text)),
                None if offered.contains(&&*dotted(path)) => {
                    format!("#{name} = {}", literal(name, key, key.default.unwrap_or_default()))
                }
                None => continue,
            };
            let [set, unset] = tables.entry(dotted(table)).or_default();
            let lines = if line.starts_with('#') { unset } else { set };
            for sentence in key.description.into_iter().flat_map(|text| text.split_inclusive(". "))
            {
                let _ = writeln!(lines, "# {}", sentence.trim_end());
            }
            let _ = writeln!(lines, "{line}\n");
        }
        let tables = tables.iter().map(|(name, [set, unset])| format!("[{name}]\n{set}{unset}"));
        Template { text: tables.collect::<String>().trim_end().to_owned() + "\n", secrets }
    }
}

/// The value as the schema wants it written.
fn literal(name: &str, key: &Declared, text: &str) -> String {
    match key.kind {
        Kind::Boolean if !text.is_empty() => text.to_lowercase(),
        Kind::Count if let Ok(count) = text.parse::<u64>() => count.to_string(),
        Kind::Choice(names)
            if let Some(name) = names.iter().find(|name| fold(name) == fold(text)) =>
        {
            name.to_toml_value()
        }
        // In a file, a relative path would start from that file's folder.
        _ if name.ends_with("_file")
            && let Ok(path) = std::path::absolute(text) =>
        {
            path.to_string_lossy().to_toml_value()
        }
        _ => text.to_toml_value(),
    }
}
