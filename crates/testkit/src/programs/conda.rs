//! Installs from conda-forge.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::cache;
use super::launch::folder_on_path;

/// Returns the folder that holds `program`, or `None` if it needs an installer and there is none.
pub(super) fn install(package: &str, version: &str, program: &str) -> Option<PathBuf> {
    let programs = |prefix: &Path| {
        let folders = ["bin", ".pixi/envs/default/bin"].map(|folder| prefix.join(folder));
        folders.into_iter().find(|folder| folder.join(program).exists())
    };
    let create = |prefix: &Path| {
        let tools = ["micromamba", "mamba", "conda", "pixi"];
        let tool = tools.into_iter().find(|tool| folder_on_path(tool).is_some())?;
        let spec = format!("{package}={version}");
        cache::report(&format!("fetching {spec} from conda-forge into {}", prefix.display()));
        let mut command = Command::new(tool);
        if tool == "pixi" {
            cache::run(&spec, command.args(["init", "--channel", "conda-forge"]).arg(prefix));
            cache::run(&spec, Command::new(tool).args(["add", &spec]).current_dir(prefix));
        } else {
            command.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
            cache::run(&spec, command.arg("--prefix").arg(prefix).arg(&spec));
        }
        Some(())
    };
    let name = format!("{package}-{version}");
    programs(&cache::folder(&name, |prefix| programs(prefix).is_some(), create)?)
}
