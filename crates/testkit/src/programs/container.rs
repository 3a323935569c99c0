//! Runs a server's program from its official image, through the `docker` command.
//!
//! The container shares the host's network, user and temporary folder, so that the same arguments
//! serve as for a local program.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use super::cache;
use super::launch::Launch;
use crate::watchdog::Watchdog;
use crate::{Signal, eventually, in_time, unique};

pub(crate) struct Container {
    name: String,
    _watchdog: Watchdog,
}

impl Container {
    /// Whether an engine answers and runs `image`, which is pulled if it is missing. Only Linux lets
    /// a container share its loopback interface.
    pub(super) async fn works(image: &str) -> bool {
        // Unlike `info`, `version` fails without an engine in every release of the command.
        if !cfg!(target_os = "linux") || docker(&["version"]).await.is_err() {
            return false;
        }
        if docker(&["image", "inspect", image]).await.is_err() {
            let image = image.to_owned();
            cache::report(&format!("fetching {image} with docker"));
            let pull = move || cache::run(&image, Command::new("docker").args(["pull", &image]));
            tokio::task::spawn_blocking(pull).await.expect("a pulled image");
        }
        let launch = Launch { program: "true", args: Vec::new(), env: Vec::new() };
        let Ok(container) = Self::start(image, &launch).await else { return false };
        eventually("a trial container to end", async || container.ended().await).await
    }

    pub(super) async fn start(image: &str, launch: &Launch) -> Result<Self, String> {
        let name = unique("dispatcher-testkit");
        let watchdog = Watchdog::new(r#"docker rm --force --volumes "$1""#, &name);
        let owner =
            tempfile::tempfile().and_then(|file| file.metadata()).expect("a temporary file");
        let user = format!("{}:{}", owner.uid(), owner.gid());
        let volume = format!("{0}:{0}", std::env::temp_dir().display());
        let env: Vec<_> =
            launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect();

        let mut args = vec!["run", "--detach", "--name", &name, "--network", "host"];
        args.extend(["--user", &user, "--volume", &volume, "--entrypoint", launch.program]);
        args.extend(env.iter().flat_map(|variable| ["--env", variable]));
        args.push(image);
        args.extend(launch.args.iter().map(String::as_str));
        docker(&args).await?;
        Ok(Self { name, _watchdog: watchdog })
    }

    pub(super) async fn signal(&self, signal: Signal) {
        let command: &[&str] = match signal {
            Signal::SIGSTOP => &["pause"],
            Signal::SIGCONT => &["unpause"],
            Signal::SIGKILL => &["kill"],
            _ => &["stop", "-t", "60"],
        };
        docker(&[command, &[&self.name]].concat()).await.expect("a container that takes signals");
    }

    pub(super) async fn ended(&self) -> Option<bool> {
        let format = "{{.State.Status}} {{.State.ExitCode}}";
        let state = docker(&["container", "inspect", "--format", format, &self.name]).await;
        let state = state.expect("a container's state");
        state.lines().next()?.strip_prefix("exited ").map(|code| code == "0")
    }

    pub(super) async fn output(&self) -> String {
        docker(&["logs", &self.name]).await.unwrap_or_default()
    }
}

/// Runs `docker`, and returns its standard output followed by its standard error. A failure returns
/// the same text as the error.
async fn docker(args: &[&str]) -> Result<String, String> {
    let mut command = tokio::process::Command::new("docker");
    command.args(args).stdin(Stdio::null()).kill_on_drop(true);
    let output = in_time("docker to answer", command.output()).await;
    let output = output.map_err(|error| format!("cannot start docker: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}
