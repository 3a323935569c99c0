//! Starts buildah, which builds and runs images without a container engine.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit};
use serde_json::Value;

use crate::cargo;

pub(super) const DOCKERFILE: &str = "deploy/Dockerfile";

/// A working container, which is removed when this is dropped.
pub(super) struct Container {
    name: String,
}

impl Container {
    /// From an image in buildah's storage, or from `scratch`.
    pub(super) fn create(image: &str) -> Result<Self> {
        let name = cargo::read(command(&["from", "--pull-never"]).args(limits()?).arg(image))?;
        Ok(Self { name: name.trim().to_owned() })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The image's `ENTRYPOINT`, which `buildah run` does not apply by itself.
    pub(super) fn entrypoint(&self) -> Result<Vec<String>> {
        let mut about: Value = cargo::read(&mut command(&["inspect", &self.name]))?.parse()?;
        let entrypoint = about["OCIv1"]["config"]["Entrypoint"].take();
        serde_json::from_value(entrypoint).context("the image has no entrypoint")
    }

    /// Runs the arguments that the caller adds, as the image's user and on the host's network.
    pub(super) fn run(&self, variables: &[(&str, &str)]) -> Command {
        let mut run = isolated("run");
        run.args(variables.iter().map(|(name, value)| format!("--env={name}={value}")));
        run.args([&self.name, "--"]);
        run
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = command(&["rm", &self.name]).stdout(Stdio::null()).status();
    }
}

pub(super) fn ensure_installed() -> Result<()> {
    let version = cargo::read(&mut command(&["--version"]));
    version.map(drop).context("this task needs buildah: install the package of that name")
}

pub(super) fn command(args: &[&str]) -> Command {
    let mut command = Command::new("buildah");
    command.args(args);
    command
}

/// `buildah build` or `buildah run` in a chroot, which also works inside a container or a sandbox.
pub(super) fn isolated(subcommand: &str) -> Command {
    command(&[subcommand, "--isolation", "chroot"])
}

/// Without these flags buildah raises both limits, and fails where that is not allowed.
pub(super) fn limits() -> Result<[String; 2]> {
    let flag = |name, resource| {
        let limit = getrlimit(resource)?.1.min(16_384);
        anyhow::Ok(format!("--ulimit={name}={limit}:{limit}"))
    };
    Ok([flag("nofile", Resource::RLIMIT_NOFILE)?, flag("nproc", Resource::RLIMIT_NPROC)?])
}
