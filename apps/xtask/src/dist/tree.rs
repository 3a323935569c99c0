//! The files of a package, and the tar archive of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::EntryType;

/// The time of every file. Some versions of tar warn of a time of zero.
pub(super) const MODIFIED: u64 = 1_000_000_000;

/// The same files always give the same bytes: no owner or time of the builder's goes in.
#[derive(Default)]
pub(super) struct Tree {
    files: BTreeMap<PathBuf, (u32, Vec<u8>)>,
}

impl Tree {
    pub(super) fn add(&mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), (0o644, content.into()));
    }

    pub(super) fn add_executable(&mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), (0o755, content.into()));
    }

    /// Adds a file, or a folder with all that it holds.
    pub(super) fn copy(&mut self, source: &Path, path: &Path) -> Result<()> {
        if !source.is_dir() {
            let content = fs::read(source);
            self.add(path, content.with_context(|| format!("cannot read {}", source.display()))?);
            return Ok(());
        }
        for entry in source.read_dir()? {
            let name = entry?.file_name();
            self.copy(&source.join(&name), &path.join(&name))?;
        }
        Ok(())
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(PathBuf::as_path)
    }

    /// The files' size in KiB, each rounded up.
    pub(super) fn kibibytes(&self) -> usize {
        self.files.values().map(|(_, content)| content.len().div_ceil(1024)).sum()
    }

    pub(super) fn to_tar_gz(&self) -> Result<Vec<u8>> {
        // dpkg creates only the folders that have an entry, which must come before their files.
        let entries: BTreeSet<&Path> = self.paths().flat_map(Path::ancestors).collect();
        let mut tar = tar::Builder::new(Vec::new());
        for path in entries.into_iter().filter(|path| !path.as_os_str().is_empty()) {
            let (kind, mode, content) = match self.files.get(path) {
                Some((mode, content)) => (EntryType::Regular, *mode, content.as_slice()),
                None => (EntryType::Directory, 0o755, [].as_slice()),
            };
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(content.len() as u64);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_username("root")?;
            header.set_groupname("root")?;
            header.set_mtime(MODIFIED);
            tar.append_data(&mut header, path, content)?;
        }
        gzip(&tar.into_inner()?, Compression::default())
    }
}

pub(super) fn gzip(content: &[u8], level: Compression) -> Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), level);
    gzip.write_all(content)?;
    Ok(gzip.finish()?)
}
