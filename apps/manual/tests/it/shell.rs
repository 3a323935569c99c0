//! The reader's terminal: one Bash session that keeps its folder, variables and background jobs.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use dispatcher_testkit::{
    Process, Scratch, TEST_TIMEOUT, eventually_within, remove_package_variables, tapeworm,
};

use crate::root;

/// Cargo may have to compile the MongoDB driver, after waiting for another guide's build.
const CARGO_TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// Runs each numbered script once it appears, and leaves the status of its last failed command.
const SESSION: &str = r#"
exec 2>&1
trap '_status=$?' ERR
for ((_step = 1; ; _step++)); do
    until [ -e "$0/$_step.sh" ]; do sleep 0.05; done
    _status=0
    . "$0/$_step.sh"
    echo "$_status" > "$0/$_step.status"
done
"#;

/// Stands in for `cargo`. The lock file is copied each time because `cargo add` prunes it.
const CARGO: &str = r#"#!/bin/sh
if [ "$1" = install ]; then
    for path; do :; done
    exec grep -q '^\[package\]' "$path/Cargo.toml"
fi
if [ -e Cargo.toml ]; then cp "$CHECKOUT/Cargo.lock" .; fi
exec "$REAL_CARGO" "$@"
"#;

pub(crate) struct Shell {
    process: Process,
    scripts: usize,
    /// Where the output of the last commands begins.
    mark: usize,
    folder: Scratch,
}

impl Shell {
    /// Starts a session in an empty folder, with Node, Cargo and the two daemons on `PATH`.
    pub(crate) async fn start(variables: &[(&str, String)]) -> Self {
        let folder = Scratch::new("guide");
        let [bin, home] = ["bin", "home"].map(|name| folder.path().join(name));
        for path in [&bin, &home] {
            fs::create_dir(path).unwrap();
        }
        let executable = fs::Permissions::from_mode(0o755);
        fs::set_permissions(folder.write("bin/cargo", CARGO), executable).unwrap();
        let test_program = env::current_exe().unwrap();
        for name in ["dispatcherd", "queryd"] {
            let program = test_program.ancestors().nth(2).unwrap().join(name);
            assert!(program.exists(), "{name} is not built; run `cargo xtask test guides::`");
            symlink(program, bin.join(name)).unwrap();
        }

        let mut bash = Command::new("bash");
        bash.args(["-c", SESSION]).arg(folder.path()).current_dir(home);
        remove_package_variables(&mut bash);
        bash.envs(variables.iter().cloned())
            .env("CHECKOUT", root())
            .env("PATH", env::join_paths([bin].into_iter().chain(path_with_node().await)).unwrap())
            .env("REAL_CARGO", env!("CARGO"))
            .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap())
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("CARGO_NET_OFFLINE", "true")
            .env("npm_config_prefer_offline", "true")
            .env("npm_config_ignore_scripts", "true")
            .env("npm_config_audit", "false")
            .env_remove("RUST_LOG");
        Self { process: Process::spawn(&mut bash), scripts: 0, mark: 0, folder }
    }

    /// Runs the commands to their end, and tells whether all of them succeeded.
    pub(crate) async fn run(&mut self, commands: &str) -> bool {
        self.mark = self.process.stdout().len();
        self.scripts += 1;
        let file = |ending| self.folder.path().join(format!("{}.{ending}", self.scripts));
        // The session must not see half of a script.
        fs::rename(self.folder.write("next.sh", commands), file("sh")).unwrap();
        let limit = if commands.contains("cargo ") { CARGO_TIMEOUT } else { TEST_TIMEOUT };
        let status = eventually_within(limit, commands, async || {
            self.process.assert_running();
            fs::read_to_string(file("status")).ok().filter(|status| status.ends_with('\n'))
        });
        status.await == "0\n"
    }

    /// Writes a file, at a path that starts from the session's current folder.
    pub(crate) async fn write(&mut self, path: &str, content: &str) -> bool {
        let source = self.folder.write("content", content);
        self.run(&format!("cp '{}' '{path}'", source.display())).await
    }

    /// What any program has printed since the last commands began.
    pub(crate) fn output(&self) -> String {
        self.process.stdout().split_off(self.mark)
    }

    /// All that the session has printed.
    pub(crate) fn transcript(&self) -> String {
        self.process.stdout()
    }
}

async fn path_with_node() -> Vec<PathBuf> {
    let node = tapeworm().await.command("").await;
    let path = node.get_envs().find_map(|(name, value)| value.filter(|_| name == "PATH"));
    env::split_paths(path.unwrap()).collect()
}

#[tokio::test]
async fn a_session_keeps_its_state_and_notices_any_failed_command() {
    let mut shell = Shell::start(&[]).await;
    assert!(shell.run("mkdir inner\ncd inner\nname=a.txt\necho earlier").await);
    assert!(shell.write("a.txt", "content\n").await);
    assert!(shell.run("cat ../inner/$name >&2").await);
    assert_eq!(shell.output(), "content\n");
    assert!(!shell.run("false\ntrue").await);
    assert!(shell.run(r#"cargo install --locked --path "$CHECKOUT/apps/queryd""#).await);
    assert!(!shell.run(r#"cargo install --locked --path "$CHECKOUT/apps/gone""#).await);
}
