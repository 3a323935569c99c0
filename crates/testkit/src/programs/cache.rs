//! Installs that test processes share.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::launch::variable;
use crate::Process;

/// How often a running installer is reported, so that a slow download does not look like a hang.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// Returns the cache folder `name`, after `install` has filled it unless `complete` says that it is.
///
/// Conda environments cannot be moved, so an install happens in place. A marker beside the folder
/// outlives an interrupted one, and the next caller starts again.
pub(crate) fn folder(
    name: &str,
    complete: impl Fn(&Path) -> bool,
    install: impl FnOnce(&Path) -> Option<()>,
) -> Option<PathBuf> {
    let base = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let root = base.expect("HOME or XDG_CACHE_HOME").join("dispatcher-testkit");
    folder_in(&root, name, complete, install)
}

/// Runs the installer of `what` to its end, however long the download takes, and reports on
/// standard error that it is still at work.
pub(crate) fn run(what: &str, command: &mut Command) {
    let (process, started) = (Process::spawn(command), Instant::now());
    let mut next_report = REPORT_INTERVAL;
    while process.status().is_none() {
        std::thread::sleep(Duration::from_millis(100));
        if started.elapsed() >= next_report {
            report(&format!("still fetching {what} after {} s", started.elapsed().as_secs()));
            next_report = started.elapsed() + REPORT_INTERVAL;
        }
    }
    assert!(process.status().is_some_and(|status| status.success()), "{command:?} failed");
}

/// Prints a line of progress on standard error.
pub(crate) fn report(text: &str) {
    // Cargo may be building at the same time, with its progress bar on the current line.
    let erase_line = if io::stderr().is_terminal() { "\x1b[K" } else { "" };
    // Formatted first, the line is written in one piece and cannot mix with cargo's.
    let line = format!("{erase_line}{text}\n");
    eprint!("{line}");
}

fn folder_in(
    root: &Path,
    name: &str,
    complete: impl Fn(&Path) -> bool,
    install: impl FnOnce(&Path) -> Option<()>,
) -> Option<PathBuf> {
    fs::create_dir_all(root).expect("a writable cache folder");
    let lock = File::create(root.join(format!("{name}.lock"))).expect("a writable cache folder");
    lock.lock().expect("a file lock");

    let (folder, unfinished) = (root.join(name), root.join(format!("{name}.unfinished")));
    if unfinished.exists() || !complete(&folder) {
        File::create(&unfinished).expect("a writable cache folder");
        let _ = fs::remove_dir_all(&folder);
        install(&folder)?;
        assert!(complete(&folder), "the install into {} is incomplete", folder.display());
        fs::remove_file(&unfinished).expect("a writable cache folder");
    }
    Some(folder)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn an_interrupted_install_is_redone_once_however_many_ask() {
        let root = tempfile::tempdir().unwrap();
        let interrupted = |folder: &Path| fs::create_dir(folder).ok().and(None);
        assert_eq!(folder_in(root.path(), "tool", Path::exists, interrupted), None);

        let installs = AtomicUsize::new(0);
        let install = |folder: &Path| {
            installs.fetch_add(1, Ordering::Relaxed);
            fs::create_dir(folder).ok()
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| folder_in(root.path(), "tool", Path::exists, install).unwrap());
            }
        });
        assert_eq!(installs.into_inner(), 1);
    }
}
