//! Starts cargo on this workspace.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The workspace's top folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("apps/xtask in a workspace")
}

/// A cargo command that runs in the top folder, with this process's environment.
pub(crate) fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).args(args);
    // `cargo run` describes xtask in these. Build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        let is_of = |prefix| name.to_string_lossy().starts_with(prefix);
        if is_of("CARGO_PKG_") || is_of("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a command to a successful end.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start `{}`", show(command)))?;
    ensure!(status.success(), "`{}` failed", show(command));
    Ok(())
}

/// Runs a command to a successful end, and returns its standard output.
pub(crate) fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start `{}`", show(command)))?;
    ensure!(output.status.success(), "`{}` failed", show(command));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Builds one of the workspace's programs, in xtask's own profile, and returns its path.
pub(crate) fn binary(name: &str) -> Result<PathBuf> {
    build([("--bin", name)]).map(|[program]| program)
}

/// Builds targets side by side, with the whole workspace's features, which xtask itself was built
/// with. Each target is `--bin` or `--example`, and a name. Returns their paths in the same order.
pub(crate) fn build<const N: usize>(targets: [(&str, &str); N]) -> Result<[PathBuf; N]> {
    let mut build = command(&["build", "--message-format=json-render-diagnostics"]);
    build.args(targets.iter().flat_map(|(kind, name)| [kind, name]));
    let messages = read(build.args((!cfg!(debug_assertions)).then_some("--release")))?;
    let mut programs = [const { PathBuf::new() }; N];
    for (program, (_, name)) in programs.iter_mut().zip(targets) {
        let executable = |line: &str| {
            let message: Value = serde_json::from_str(line).ok()?;
            let path = message["executable"].as_str();
            path.filter(|_| message["target"]["name"] == name).map(Into::into)
        };
        let found = messages.lines().find_map(executable);
        *program = found.with_context(|| format!("cargo built no {name}"))?;
    }
    Ok(programs)
}

fn show(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = [program].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
