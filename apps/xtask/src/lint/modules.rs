//! Finds and parses the modules that make up a Cargo target.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use syn::{Attribute, Item};

/// A module, in a file of its own or inline.
pub(super) struct Module {
    /// The names that lead to the module from the crate's root.
    pub(super) path: Vec<String>,
    pub(super) file: PathBuf,
    pub(super) items: Vec<Item>,
}

/// The module in the file `root` and all modules below it, except those marked `#[cfg(test)]`.
pub(super) fn load(root: &Path) -> Result<Vec<Module>> {
    let folder = root.parent().context("a target with no folder")?;
    let mut modules = Vec::new();
    let mut unvisited = vec![parse(Vec::new(), root.to_owned())?];
    while let Some(parent) = unvisited.pop() {
        for item in &parent.items {
            let Item::Mod(child) = item else { continue };
            if child.attrs.iter().any(is_cfg_test) {
                continue;
            }
            let path = [parent.path.clone(), vec![child.ident.to_string()]].concat();
            let stem = folder.join(path.join("/"));
            unvisited.push(match &child.content {
                Some((_, items)) => {
                    Module { path, file: parent.file.clone(), items: items.clone() }
                }
                None if stem.join("mod.rs").exists() => parse(path, stem.join("mod.rs"))?,
                None => parse(path, stem.with_extension("rs"))?,
            });
        }
        modules.push(parent);
    }
    Ok(modules)
}

fn parse(path: Vec<String>, file: PathBuf) -> Result<Module> {
    let cannot_read = || format!("cannot read {}", file.display());
    let text = fs::read_to_string(&file).with_context(cannot_read)?;
    let items = syn::parse_file(&text).with_context(cannot_read)?.items;
    Ok(Module { path, file, items })
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test")
}
