//! The key and the check of a feed whose checkpoint is in a file.

use std::fmt;
use std::path::{Path, PathBuf};

use dispatcher_config::{Keys, Section};
use dispatcher_core::Fault;

use crate::FileStore;

/// Which file holds a feed's checkpoint.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct FileStoreConfig {
    database: String,
    checkpoint_file: PathBuf,
}

impl Keys for FileStoreConfig {
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "checkpoint_file",
        "Keeps the checkpoint in this file instead of MongoDB. The feed then has no lease and no quarantine.",
    )];
}

impl FileStoreConfig {
    /// Reads a feed's keys.
    pub fn read(feed: &Section) -> Result<Self, Fault> {
        let Self { database, checkpoint_file: path } = feed.read()?;
        Ok(Self { database, checkpoint_file: std::path::absolute(&path).unwrap_or(path) })
    }

    /// Another file in the same folder, whose name is the checkpoint's followed by `suffix`.
    #[must_use]
    pub fn with_name_suffix(&self, suffix: &str) -> Self {
        let mut path = self.checkpoint_file.clone().into_os_string();
        path.push(suffix);
        Self { checkpoint_file: path.into(), ..self.clone() }
    }

    /// The store of a feed that takes `collection` to `destination`.
    pub fn build(&self, collection: &str, destination: &str) -> FileStore {
        FileStore::new(
            &self.checkpoint_file,
            format!("{}.{collection} -> {destination}", self.database),
        )
    }

    /// Fails if the file's folder is missing.
    pub fn check(&self) -> Result<(), Fault> {
        if self.checkpoint_file.parent().is_some_and(Path::is_dir) {
            return Ok(());
        }
        Err(Fault::fatal(format!("the folder of {self} is missing")).with_fix("create it"))
    }

    /// The file's text, whether or not a feed can open it.
    pub fn content(&self) -> Option<String> {
        String::from_utf8(dispatcher_io::read_limited(&self.checkpoint_file, 1 << 20).ok()?).ok()
    }
}

impl fmt::Display for FileStoreConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.checkpoint_file.display().fmt(f)
    }
}
