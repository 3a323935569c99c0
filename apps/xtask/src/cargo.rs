//! Starts cargo on this workspace.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dispatcher_testkit::remove_package_variables;
use serde_json::Value;

/// The workspace's top folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("apps/xtask in a workspace")
}

/// A cargo command that runs in the top folder, with this process's environment.
pub(crate) fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).args(args);
    remove_package_variables(&mut command);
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
    let mut build = command(&["build"]);
    build.args(targets.iter().flat_map(|(kind, name)| [kind, name]));
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    executables(&mut build, targets.map(|(_, name)| name))
}

/// Runs a `cargo build` command, and returns the paths of the named executables in the same order.
pub(crate) fn executables<const N: usize>(
    build: &mut Command,
    names: [&str; N],
) -> Result<[PathBuf; N]> {
    let output = read(build.arg("--message-format=json-render-diagnostics"))?;
    let messages: Vec<Value> = output.lines().filter_map(|line| line.parse().ok()).collect();
    let mut paths = [const { PathBuf::new() }; N];
    for (path, name) in paths.iter_mut().zip(names) {
        let mut own = messages.iter().filter(|message| message["target"]["name"] == name);
        let found = own.find_map(|message| message["executable"].as_str());
        *path = found.with_context(|| format!("cargo built no {name}"))?.into();
    }
    Ok(paths)
}

fn show(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = [program].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
