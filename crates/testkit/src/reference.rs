//! Compares what a program offers with the reference pages in `docs/reference`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The text of some reference pages.
#[derive(Debug)]
pub struct Reference(String);

impl Reference {
    /// Reads pages such as `commands.md`.
    pub fn read(pages: &[&str]) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference");
        let read = |page: &&str| std::fs::read_to_string(folder.join(page)).expect("a page");
        Self(pages.iter().map(read).collect())
    }

    /// The keys in `program schema` that the pages do not have in backticks. A key of `[feed]` may
    /// be written without its table.
    pub fn missing_keys(&self, program: &str) -> Vec<String> {
        let schema: Value = output(program, &["schema"]).parse().expect("JSON");
        let keys = keys_of(&schema, "");
        assert!(keys.iter().any(|key| key == "mongodb.uri"), "{keys:?}");
        let is_there = |key: &str| self.0.contains(&format!("`{key}`"));
        let is_documented =
            |key: &str| is_there(key) || key.strip_prefix("feed.").is_some_and(is_there);
        keys.into_iter().filter(|key| !is_documented(key)).collect()
    }

    /// The commands and long flags in the program's help that the pages do not have.
    pub fn missing_arguments(&self, program: &str) -> Vec<String> {
        let name = Path::new(program).file_name().expect("a program").to_string_lossy();
        let flags = words(&self.0);
        let (mut missing, mut commands) = (BTreeSet::new(), vec![String::new()]);
        while let Some(command) = commands.pop() {
            let path: Vec<_> = command.split_whitespace().collect();
            let help = output(program, &[&path[..], &["--help"]].concat());
            let own = words(&help).into_iter().filter(|word| word.starts_with("--"));
            missing.extend(own.filter(|flag| !flags.contains(flag)).map(str::to_owned));
            let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
            for child in listed.map_while(|line| line.split_whitespace().next()) {
                let child = format!("{command} {child}").trim().to_owned();
                if child.ends_with("help") {
                    continue;
                }
                if ![format!("`{child}"), format!("{name} {child}")]
                    .iter()
                    .any(|form| self.0.contains(form))
                {
                    missing.insert(child.clone());
                }
                commands.push(child);
            }
        }
        Vec::from_iter(missing)
    }

    /// The metrics of a `/metrics` page that the pages do not have in backticks.
    pub fn missing_metrics(&self, page: &str) -> Vec<String> {
        let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
        let suffix = |name: &str, kind| {
            if kind == "counter" && !name.ends_with("_total") { "_total" } else { "" }
        };
        let names: Vec<_> =
            types.map(|(name, kind)| format!("{name}{}", suffix(name, kind))).collect();
        assert!(!names.is_empty(), "no metric in {page}");
        names.into_iter().filter(|name| !self.0.contains(&format!("`{name}`"))).collect()
    }
}

fn output(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).env_clear().args(args).output().expect("a program");
    assert!(output.status.success(), "{args:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect()
}

fn keys_of(table: &Value, prefix: &str) -> Vec<String> {
    let members = table["properties"].as_object().into_iter().flatten();
    let keys = members.flat_map(|(name, member)| match member["type"] == "object" {
        true => keys_of(member, &format!("{prefix}{name}.")),
        false => vec![format!("{prefix}{name}")],
    });
    keys.collect()
}
