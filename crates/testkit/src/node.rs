//! Node.js with pinned npm packages, for the interop tests and the demo.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Process;
use crate::programs::{NODE, cache};

/// Node.js with a set of packages installed.
#[derive(Debug)]
pub struct Node {
    folder: PathBuf,
}

/// Installs `packages`, each as `name@exact.version`, into the cache unless they are there.
pub async fn node(packages: &[&str]) -> Node {
    let mut npm = NODE.command("npm").await;
    npm.args(["install", "--save-exact", "--ignore-scripts", "--no-audit", "--no-fund"]);
    npm.args(packages);
    let names = packages.join(" ");
    let digest = uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_OID, names.as_bytes());
    let install = move |folder: &Path| {
        std::fs::create_dir_all(folder.join("node_modules")).expect("a writable cache folder");
        std::fs::write(folder.join("package.json"), "{}").expect("a writable cache folder");
        cache::report(&format!("fetching {names} with npm into {}", folder.display()));
        cache::run("the npm packages", npm.current_dir(folder));
        Some(())
    };
    let cached = move || cache::folder(&format!("npm-{}", digest.simple()), Path::exists, install);
    let folder = tokio::task::spawn_blocking(cached).await.expect("an npm install");
    Node { folder: folder.expect("an npm install") }
}

/// Node.js with the event store tapeworm, its MongoDB store and the driver.
pub async fn tapeworm() -> Node {
    node(&["tapeworm@0.5.0", "tapeworm_persistence_store_mongodb@3.1.0", "mongodb@6.22.0"]).await
}

impl Node {
    /// A command that runs the CommonJS source `script`, which can `require` the packages. Further
    /// arguments appear from `process.argv[1]` on.
    pub async fn command(&self, script: &str) -> Command {
        let mut command = NODE.command("node").await;
        command.current_dir(&self.folder).args(["--eval", script, "--"]);
        command
    }

    /// Starts `script` with `args`.
    pub async fn spawn(&self, script: &str, args: &[&str]) -> Process {
        Process::spawn(self.command(script).await.args(args))
    }

    /// Runs `script` with `args` to a successful end, and returns its standard output.
    pub async fn run(&self, script: &str, args: &[&str]) -> String {
        let process = self.spawn(script, args).await;
        assert!(process.wait().await.success(), "the Node script failed");
        process.stdout()
    }
}
