//! A terminal that a test can close.

use std::os::fd::OwnedFd;
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::OpenptyResult;

use crate::{Process, Signal};

/// A pseudo-terminal that nobody reads.
#[derive(Debug)]
pub struct Terminal {
    path: String,
    _ends: [OwnedFd; 2],
}

impl Terminal {
    /// Opens one.
    pub fn open() -> Self {
        let OpenptyResult { master, slave } = nix::pty::openpty(None, None).expect("a terminal");
        let path = nix::unistd::ttyname(&slave).expect("its name").display().to_string();
        // A child that inherited an end would keep the terminal open.
        for end in [&master, &slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).expect("a flag");
        }
        Self { path, _ends: [master, slave] }
    }

    /// A command, with no variables, whose output number `descriptor` goes to the terminal.
    pub fn command(&self, program: &str, descriptor: u8) -> Command {
        let script = format!(r#"exec "$0" "$@" {descriptor}>{}"#, self.path);
        let mut command = Command::new("/bin/sh");
        command.env_clear().args(["-c", &script, program]);
        command
    }

    /// Closes the terminal and sends SIGHUP, as a shell does to its jobs.
    pub fn hang_up(self, process: &Process) {
        drop(self);
        process.signal(Signal::SIGHUP);
    }
}
