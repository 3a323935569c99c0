//! Clean-up that survives SIGKILL.
//!
//! Statics are never dropped and a killed process runs no code, so each clean-up belongs to a
//! shell that blocks on a pipe from this process. The kernel closes the pipe however we end.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A temporary folder that is removed when this is dropped or the process ends.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    _watchdog: Watchdog,
}

impl Scratch {
    /// Creates an empty folder with `label` in its name.
    pub fn new(label: &str) -> Self {
        let prefix = format!("dispatcher-{label}-");
        let path = tempfile::Builder::new().prefix(&prefix).tempdir().expect("a folder").keep();
        // A server that is dying at the same moment can still create a file.
        let script = r#"for _ in 1 2 3; do rm -rf "$1" && break; sleep 1; done"#;
        Self { _watchdog: Watchdog::new(script, &path), path }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file in the folder and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path.join(name);
        std::fs::write(&path, content).expect("a writable scratch folder");
        path
    }
}

/// A shell that leads a new process group and runs a script once it is dropped or orphaned.
#[derive(Debug)]
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// The script sees `argument` as `$1`.
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        // An orphaned group that holds a frozen process is sent SIGHUP.
        let script = format!("trap '' HUP INT TERM; read _; {script}");
        let shell = Command::new("/bin/sh")
            .args(["-c", &script, "watchdog"])
            .arg(argument)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Self(shell.expect("a shell at /bin/sh"))
    }

    pub(crate) fn group(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}
