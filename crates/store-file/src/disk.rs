//! The blocking work on the checkpoint file.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use dispatcher_core::{Fault, Halt, ResumeState, SnapshotRequest, Version};
use serde::{Deserialize, Serialize};

/// A resume token holds its document's key, and can be as large as MongoDB allows for a document.
const MAX_BYTES: u64 = 32 << 20;
/// As in Linux. Opening the file reports a circle of links.
const MAX_LINKS: usize = 40;
const REQUESTS: &str = ".snapshots";

#[derive(Debug)]
pub(crate) struct Disk {
    path: PathBuf,
    feed: String,
    lock: Option<File>,
    /// The version in the file, known only while the lock keeps others from changing it.
    saved: Option<Version>,
}

/// The state's own `format` field versions the whole file.
#[derive(Serialize, Deserialize)]
struct Content {
    feed: String,
    #[serde(flatten)]
    state: ResumeState,
}

impl Disk {
    pub(crate) fn new(path: PathBuf, feed: String) -> Self {
        Self { path, feed, lock: None, saved: None }
    }

    /// Each save replaces the checkpoint's inode, so the lock needs a file of its own.
    pub(crate) fn lock(&mut self) -> Result<(), Fault> {
        if self.lock.is_some() {
            return Ok(());
        }
        let file = File::options().create(true).append(true).open(self.with_suffix(".lock"));
        let file = file.map_err(|error| self.failed("lock", &error))?;
        match file.try_lock() {
            Ok(()) => self.lock = Some(file),
            Err(TryLockError::Error(error)) => return Err(self.failed("lock", &error)),
            Err(TryLockError::WouldBlock) => {
                return Err(self
                    .refuse("is in use by another process")
                    .with_fix("stop that process first, or give this feed a file of its own"));
            }
        }
        Ok(())
    }

    pub(crate) fn unlock(&mut self) {
        (self.lock, self.saved) = (None, None);
    }

    pub(crate) fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        self.lock()?;
        let state = self.read()?;
        if state.is_none() {
            self.forget_requests()?;
        }
        self.saved = state.as_ref().map(|state| state.version);
        Ok(state)
    }

    pub(crate) fn read(&self) -> Result<Option<ResumeState>, Fault> {
        match self.content()? {
            Some(content) if content.feed != self.feed => Err(self.foreign(&content.feed)),
            content => Ok(content.map(|content| content.state)),
        }
    }

    /// The halt has a file of its own, since a feed can halt before it has a state.
    pub(crate) fn record_halt(&self, halt: &Halt) -> Result<(), Fault> {
        let write = || fs::write(self.with_suffix(".halt"), serde_json::to_vec(halt)?);
        write().map_err(|error| self.failed("write the reason for the halt beside", &error))
    }

    pub(crate) fn halt(&self) -> Option<Halt> {
        let bytes = dispatcher_io::read_limited(self.with_suffix(".halt"), MAX_BYTES).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    pub(crate) fn forget_halt(&self) -> Result<(), Fault> {
        self.remove(".halt", "remove the reason for the last halt from beside")
    }

    /// The requests have a file of their own, since only the feed may write the checkpoint.
    pub(crate) fn requests(&self) -> Result<Vec<SnapshotRequest>, Fault> {
        let read = || {
            let bytes = dispatcher_io::read_limited(self.with_suffix(REQUESTS), MAX_BYTES)?;
            io::Result::Ok(serde_json::from_slice(&bytes)?)
        };
        match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.map_err(|error| {
                let path = self.with_suffix(REQUESTS);
                Fault::fatal(format!("cannot read the requests in {}: {error}", path.display()))
                    .with_fix("delete that file, and run `dispatcherd snapshot` as the feed's user")
            }),
        }
    }

    pub(crate) fn add_request(&self, request: &SnapshotRequest) -> Result<(), Fault> {
        let failed = |error| self.failed("store the request beside", &error);
        // The folder is locked, since each request replaces the file.
        let folder = File::open(self.folder()).map_err(failed)?;
        folder.lock().map_err(failed)?;
        let (state, mut requests) = (self.read()?, self.requests()?);
        request.add_to(&mut requests, state.as_ref().and_then(|it| it.progress.snapshots()))?;
        self.replace(REQUESTS, &requests).map_err(failed)
    }

    /// Only the checkpoint says which of them have been accepted.
    fn forget_requests(&self) -> Result<(), Fault> {
        self.remove(REQUESTS, "remove the requests for snapshots from beside")
    }

    fn remove(&self, suffix: &str, action: &str) -> Result<(), Fault> {
        match fs::remove_file(self.with_suffix(suffix)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.failed(action, &error)),
            _ => Ok(()),
        }
    }

    fn content(&self) -> Result<Option<Content>, Fault> {
        let unreadable = |why: &dyn std::fmt::Display| {
            self.refuse(&format!("is unreadable: {why}")).with_fix(
                "run the release that wrote it, restore it, or run `dispatcherd checkpoint reset \
                 --to <time>`",
            )
        };
        match dispatcher_io::read_limited(&self.path, MAX_BYTES) {
            Ok(bytes) => {
                serde_json::from_slice(&bytes).map(Some).map_err(|error| unreadable(&error))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(unreadable(&error)),
            Err(error) => Err(self.failed("read", &error)),
        }
    }

    fn foreign(&self, feed: &str) -> Fault {
        let force = if source(feed) == source(&self.feed) { "" } else { " --force" };
        self.refuse(&format!("belongs to {feed:?}, not to {:?}", self.feed)).with_fix(format!(
            "give this feed a file of its own, or run `dispatcherd checkpoint reset --to <time>{force}`"
        ))
    }

    pub(crate) fn save(&mut self, state: ResumeState) -> Result<(), Fault> {
        if self.saved.is_none() {
            self.load()?;
        }
        match self.saved {
            Some(saved) if state.version.epoch < saved.epoch => {
                Err(Fault::deposed("the checkpoint was reset after this state was made"))
            }
            Some(saved) if state.version < saved => Ok(()),
            _ => self.write(state),
        }
    }

    pub(crate) fn reset(&mut self, mut state: ResumeState, force: bool) -> Result<(), Fault> {
        self.lock()?;
        let old = match self.content() {
            // The rename would replace a pipe or a device.
            Err(fault) if !self.path.is_file() => return Err(fault),
            old => old.ok().flatten(),
        };
        if let Some(old) =
            old.as_ref().filter(|old| !force && source(&old.feed) != source(&self.feed))
        {
            return Err(self.foreign(&old.feed));
        }
        self.forget_halt()?;
        self.forget_requests()?;
        let old = old.map(|old| old.state.version).unwrap_or_default();
        state.version = Version { epoch: old.epoch.saturating_add(1), revision: 0 };
        self.write(state)
    }

    fn write(&mut self, state: ResumeState) -> Result<(), Fault> {
        // A failure may come after the rename, so the next save has to read the file again.
        self.saved = None;
        let content = Content { feed: self.feed.clone(), state };
        self.replace("", &content).map_err(|error| self.failed("write", &error))?;
        self.saved = Some(content.state.version);
        Ok(())
    }

    fn replace(&self, suffix: &str, content: &impl Serialize) -> io::Result<()> {
        let temporary = self.with_suffix(&format!("{suffix}.tmp"));
        let mut file = File::create(&temporary)?;
        file.write_all((serde_json::to_string_pretty(content)? + "\n").as_bytes())?;
        file.sync_all()?;
        fs::rename(&temporary, self.with_suffix(suffix))?;
        // Only Unix lets a folder be opened and synced, which makes the rename durable.
        if cfg!(unix) {
            File::open(self.folder())?.sync_all()?;
        }
        Ok(())
    }

    fn folder(&self) -> PathBuf {
        let target = self.target();
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty());
        folder.unwrap_or(Path::new(".")).to_owned()
    }

    /// Where a symbolic link leads, even if no file is there yet. A rename would replace the link,
    /// and the checkpoint would never reach the volume that the link names.
    fn target(&self) -> PathBuf {
        let mut path = self.path.clone();
        for _ in 0..MAX_LINKS {
            let Ok(next) = fs::read_link(&path) else { break };
            path.pop();
            path.push(next);
        }
        path
    }

    fn with_suffix(&self, suffix: &str) -> PathBuf {
        let mut name = self.target().into_os_string();
        name.push(suffix);
        name.into()
    }

    fn refuse(&self, problem: &str) -> Fault {
        Fault::fatal(format!("the checkpoint file {} {problem}", self.path.display()))
    }

    fn failed(&self, action: &str, error: &io::Error) -> Fault {
        use ErrorKind::*;
        let text = format!("cannot {action} the checkpoint file {}: {error}", self.path.display());
        match error.kind() {
            NotFound | PermissionDenied | NotADirectory | IsADirectory | ReadOnlyFilesystem => {
                Fault::fatal(text).with_fix("name a file in a folder that exists and is writable")
            }
            _ => Fault::transient(text),
        }
    }
}

/// The part of a feed's text that says what it reads.
fn source(feed: &str) -> &str {
    feed.split_once(" -> ").map_or(feed, |(source, _)| source)
}
