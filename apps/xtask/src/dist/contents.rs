//! What both packages hold.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::tree::Tree;
use crate::cargo;

const MANUAL: [&str; 5] = ["CHANGELOG.md", "CONTRIBUTING.md", "README.md", "deploy", "docs"];
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A built daemon.
pub(super) struct Program {
    pub(super) name: &'static str,
    pub(super) path: PathBuf,
}

impl Program {
    pub(super) fn man_page(&self) -> Result<String> {
        cargo::read(Command::new(&self.path).arg("man"))
    }

    pub(super) fn completions(&self, shell: &str) -> Result<String> {
        cargo::read(Command::new(&self.path).args(["completions", shell]))
    }
}

/// Keeps the repository's layout, so that the links between the pages work.
pub(super) fn add_manual(tree: &mut Tree, folder: &str) -> Result<()> {
    let copy = |name| tree.copy(&cargo::root().join(name), &Path::new(folder).join(name));
    MANUAL.into_iter().try_for_each(copy)
}
