//! Runs the binary to its end.

use std::process::Command;

use dispatcher_testkit::{Feed, Mongo, Process, Rabbit, Scratch};
use serde_json::Value;

pub(crate) const DISPATCHERD: &str = env!("CARGO_BIN_EXE_dispatcherd");

/// What a finished run left.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// The program with no variables at all.
pub(crate) fn dispatcherd(args: &[&str]) -> Command {
    let mut command = Command::new(DISPATCHERD);
    command.env_clear().args(args);
    command
}

pub(crate) async fn finish(command: &mut Command) -> Ran {
    let process = Process::spawn(command);
    let status = process.wait().await.code();
    Ran { status, stdout: process.stdout(), stderr: process.stderr() }
}

pub(crate) async fn with_config(config: impl AsRef<[u8]>, args: &[&str]) -> Ran {
    let folder = Scratch::new("config");
    finish(dispatcherd(args).arg("--config").arg(folder.write("dispatcher.toml", config))).await
}

pub(crate) async fn run(feed: &Feed, args: &[&str]) -> Ran {
    with_config(feed.config(), args).await
}

/// A new feed on the shared servers.
pub(crate) async fn shared_feed() -> (Feed, &'static Rabbit) {
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
    (Feed::create(DISPATCHERD, mongo, rabbit).await, rabbit)
}

impl Ran {
    /// Asserts the exit status, and that the output has each of `texts`.
    #[track_caller]
    pub(crate) fn assert(&self, status: i32, texts: &[&str]) -> &Self {
        let output = self.output();
        assert_eq!(self.status, Some(status), "{output}");
        for text in texts {
            assert!(output.contains(text), "no {text:?} in:\n{output}");
        }
        self
    }

    pub(crate) fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}
