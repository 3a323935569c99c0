//! Child processes whose output a test can read while they run.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::eventually;
use crate::watchdog::Watchdog;

/// Prepares a command that runs cargo. Cargo describes the running package in these variables, and
/// build scripts that watch them would run again.
pub fn remove_package_variables(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let has_prefix = |prefix| name.to_string_lossy().starts_with(prefix);
        if has_prefix("CARGO_PKG_") || has_prefix("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
}

/// A running program. It is killed, with its descendants, when this is dropped or the test process
/// ends. A failing test prints the end of its output.
#[derive(Debug)]
pub struct Process {
    name: String,
    pid: u32,
    child: Mutex<Child>,
    stdout: File,
    stderr: File,
    _watchdog: Watchdog,
}

impl Process {
    /// Starts `command` with no input, and captures its output.
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().expect("a temporary file"));
        let watchdog = Watchdog::new("kill -s KILL 0", "");
        let child = command
            .process_group(watchdog.group())
            .stdin(Stdio::null())
            .stdout(stdout.try_clone().expect("a file descriptor"))
            .stderr(stderr.try_clone().expect("a file descriptor"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self {
            name,
            pid: child.id(),
            child: Mutex::new(child),
            stdout,
            stderr,
            _watchdog: watchdog,
        }
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Its standard output so far, followed by its standard error.
    pub fn output(&self) -> String {
        self.stdout() + &self.stderr()
    }

    /// How it ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().expect("a child's status")
    }

    /// Panics if it has ended.
    #[track_caller]
    pub fn assert_running(&self) {
        if let Some(status) = self.status() {
            panic!("{} ended early with {status}", self.name);
        }
    }

    /// Sends a signal, and panics if the process has already ended.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.assert_running();
        nix::sys::signal::kill(Pid::from_raw(self.pid.cast_signed()), signal).expect("a signal");
    }

    /// Waits for it to end.
    pub async fn wait(&self) -> ExitStatus {
        eventually(&format!("{} to end", self.name), async || self.status()).await
    }

    /// Sends SIGTERM and waits for it to end.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait().await
    }

    /// Sends SIGKILL and waits for it to end.
    pub async fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.wait().await;
    }

    /// Waits until its output holds `text`, and panics if it ends without printing that.
    pub async fn wait_for_output(&self, text: &str) {
        eventually(&format!("{} to print {text:?}", self.name), async || {
            let ended = self.status().is_some();
            let found = self.output().contains(text);
            assert!(found || !ended, "{} ended without printing {text:?}", self.name);
            found
        })
        .await;
    }

    /// The most memory that it has held resident, in bytes. Needs Linux's `/proc`.
    pub fn peak_memory(&self) -> Option<u64> {
        self.memory("VmHWM:")
    }

    /// The memory that it holds resident now, in bytes. Needs Linux's `/proc`.
    pub fn resident_memory(&self) -> Option<u64> {
        self.memory("VmRSS:")
    }

    /// The memory that it holds now, apart from mapped files, in bytes. Needs Linux's `/proc`.
    pub fn heap_memory(&self) -> Option<u64> {
        self.memory("RssAnon:")
    }

    /// The processor time that it has used, in steps of 10 ms. Needs Linux's `/proc`.
    pub fn cpu_time(&self) -> Option<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).ok()?;
        let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let ticks: Option<u64> = user_and_system.map(|field| field.parse::<u64>().ok()).sum();
        Some(Duration::from_millis(ticks? * 10))
    }

    fn memory(&self, label: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix(label))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<&str> = output.lines().collect();
            eprintln!("---- the last output of {} (pid {}) ----", self.name, self.pid);
            for line in &lines[lines.len().saturating_sub(30)..] {
                eprintln!("{}", &line[..line.floor_char_boundary(400)]);
            }
        }
    }
}

fn read(file: &File) -> String {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    let mut bytes = vec![0; length as usize];
    // The child shares the file's offset, which a plain read would move.
    file.read_exact_at(&mut bytes, 0).expect("captured output");
    String::from_utf8_lossy(&bytes).into_owned()
}
