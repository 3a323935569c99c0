//! `cargo xtask lint`.

mod imports;
mod modules;
mod snippets;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Error, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::cargo;

/// Core stays pure: no runtime, driver, clock, randomness or I/O.
const CORE_MAY_USE: [&str; 13] = [
    "base64",
    "bson",
    "bytes",
    "foldhash",
    "hex",
    "itoa",
    "percent-encoding",
    "ryu-js",
    "serde",
    "serde_json",
    "thiserror",
    "twox-hash",
    "uuid",
];

/// The default build of dispatcherd, and the smallest ones. Between those, each checked feature is on once and off once.
const DISPATCHERD_BUILDS: [&str; 4] = [
    "default",
    "changestream,amqp,store-mongo",
    "oplog,stream,stdout,store-file",
    "oplog,amqp,tls,store-file",
];

/// No package is built with only one of these. `aws-auth` merely turns on a feature of the MongoDB
/// driver, and each set with it would compile the driver and the AWS SDK once more.
const UNCHECKED_FEATURES: [&str; 2] = ["default", "aws-auth"];

/// Builds with no source, no publisher and no store.
const INCOMPLETE_BUILDS: [&str; 3] = ["stdout,store-file", "oplog,store-file", "oplog,stdout"];

/// The version that is fetched if cargo-deny is not on PATH.
const CARGO_DENY_VERSION: &str = "0.19";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The checks to run [default: all]
    checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Check {
    /// rustfmt changes nothing
    Format,
    /// Core depends only on the crates that it may
    Core,
    /// Dependencies have an allowed licence and source, and one version each (see deny.toml)
    Deny,
    /// No source files of a crate import each other in a circle
    Imports,
    /// Each Rust snippet of the docs is in an example or a test, and so is compiled
    Snippets,
    /// Clippy finds nothing, in tests and examples too
    Clippy,
    /// rustdoc finds nothing
    Docs,
    /// Each package builds by itself, with each of its feature sets
    Features,
}

/// Runs every check, even after one has failed.
pub(crate) fn run(args: &Args) -> Result<()> {
    let checks = if args.checks.is_empty() { Check::value_variants() } else { &args.checks };
    let mut failures = Vec::new();
    for check in checks {
        eprintln!("== {check:?}");
        failures.extend(check.run().err().map(|error| format!("{error:#}")));
    }
    ensure!(failures.is_empty(), failures.join("\n       "));
    Ok(())
}

impl Check {
    fn run(self) -> Result<()> {
        let everywhere =
            |verb| cargo::command(&[verb, "--workspace", "--all-features", "--locked"]);
        match self {
            Self::Format => cargo::run(&mut cargo::command(&["fmt", "--all", "--check"])),
            Self::Core => core_dependencies(&packages()?),
            Self::Deny => dependency_policy(),
            Self::Imports => import_circles(&packages()?),
            Self::Snippets => doc_snippets(&packages()?),
            Self::Clippy => {
                cargo::run(everywhere("clippy").args(["--all-targets", "--", "-D", "warnings"]))
            }
            Self::Docs => {
                cargo::run(everywhere("doc").arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
            }
            Self::Features => feature_sets(&packages()?),
        }
    }
}

fn packages() -> Result<Vec<Value>> {
    let metadata =
        cargo::read(&mut cargo::command(&["metadata", "--format-version=1", "--no-deps"]))?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&metadata)?["packages"].take())?)
}

fn core_dependencies(packages: &[Value]) -> Result<()> {
    let core = packages.iter().find(|package| package["name"] == "dispatcher-core");
    let dependencies = core.and_then(|core| core["dependencies"].as_array()).context("no core")?;
    let forbidden: Vec<&str> = dependencies
        .iter()
        .filter(|dependency| dependency["kind"] != "dev")
        .filter_map(|dependency| dependency["name"].as_str())
        .filter(|name| !CORE_MAY_USE.contains(name))
        .collect();
    ensure!(forbidden.is_empty(), "core depends on {forbidden:?}; it may use {CORE_MAY_USE:?}");
    Ok(())
}

/// Advisories are left out: they need the network, and can fail a commit that passed the day before.
fn dependency_policy() -> Result<()> {
    let program = dispatcher_testkit::tool("cargo-deny", CARGO_DENY_VERSION).map_err(Error::msg)?;
    let mut deny = Command::new(program);
    deny.current_dir(cargo::root()).args(["--locked", "check", "licenses", "sources", "bans"]);
    cargo::run(&mut deny)
}

/// The root files of the targets whose kind is one of `kinds`.
fn target_roots<'a>(packages: &'a [Value], kinds: &[&str]) -> Vec<&'a Path> {
    let targets = packages.iter().filter_map(|package| package["targets"].as_array()).flatten();
    let wanted = targets.filter(|target| kinds.iter().any(|kind| target["kind"][0] == *kind));
    wanted.filter_map(|target| target["src_path"].as_str()).map(Path::new).collect()
}

fn import_circles(packages: &[Value]) -> Result<()> {
    let mut circles = Vec::new();
    for root in target_roots(packages, &["lib", "bin"]) {
        circles.extend(imports::circles(root)?);
    }
    ensure!(circles.is_empty(), circles.join("\n"));
    Ok(())
}

fn doc_snippets(packages: &[Value]) -> Result<()> {
    let mut sources = Vec::new();
    for root in target_roots(packages, &["example", "test"]) {
        for module in modules::load(root)? {
            sources.push(fs::read_to_string(module.file)?);
        }
    }
    let mut missing = Vec::new();
    for page in &pages_with_snippets(cargo::root())? {
        let text =
            fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))?;
        let lines = snippets::uncompiled(&text, &sources);
        missing.extend(lines.iter().map(|line| format!("{}:{line}", page.display())));
    }
    ensure!(
        missing.is_empty(),
        "nothing compiles the snippets at {missing:?}; copy each into apps/xtask/examples/snippets"
    );
    Ok(())
}

/// The Markdown files below `root` whose snippets are checked. A test in apps/manual builds those of
/// docs/guides.
fn pages_with_snippets(root: &Path) -> Result<Vec<PathBuf>> {
    let mut unvisited =
        Vec::from(["README.md", "CONTRIBUTING.md", "docs"].map(|name| root.join(name)));
    let mut pages = Vec::new();
    while let Some(path) = unvisited.pop() {
        if path.is_dir() && path != root.join("docs/guides") {
            for entry in fs::read_dir(path)? {
                unvisited.push(entry?.path());
            }
        } else if path.extension().is_some_and(|ending| ending == "md") {
            pages.push(path);
        }
    }
    pages.sort();
    Ok(pages)
}

/// In a build of the workspace, one package's features hide those that another forgot to ask for.
fn feature_sets(packages: &[Value]) -> Result<()> {
    let alone = |package: &str, features: &str| {
        let mut clippy = cargo::command(&["clippy", "--locked", "--package", package]);
        clippy.args(["--no-default-features", "--features", features, "--", "-D", "warnings"]);
        clippy
    };
    for package in packages {
        let name = package["name"].as_str().context("a package with no name")?;
        let features = package["features"].as_object().into_iter().flat_map(|map| map.keys());
        let sets = match name {
            // The testkit and the unpublished packages, such as xtask, are only built with the workspace.
            "dispatcher-testkit" => continue,
            _ if package["publish"].as_array().is_some_and(Vec::is_empty) => continue,
            // The builds of dispatcherd check its adapters.
            "dispatcher" => vec![""],
            "dispatcherd" => DISPATCHERD_BUILDS.to_vec(),
            _ => {
                let names = features.map(String::as_str);
                names.filter(|name| !UNCHECKED_FEATURES.contains(name)).chain([""]).collect()
            }
        };
        for features in sets {
            eprintln!("-- {name} [{features}]");
            cargo::run(&mut alone(name, features))?;
        }
    }
    for features in INCOMPLETE_BUILDS {
        eprintln!("-- dispatcherd [{features}] must not compile");
        let errors =
            alone("dispatcherd", features).env("CARGO_TERM_COLOR", "never").output()?.stderr;
        let errors = String::from_utf8_lossy(&errors);
        ensure!(
            errors.contains("compile_error!") && errors.contains("due to 1 previous error"),
            "dispatcherd with only {features} must fail with one clear error, but gave:\n{errors}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn core_may_use_a_runtime_only_in_its_tests() {
        let core = |kind: Value| {
            let dependencies = json!([{ "name": "bson" }, { "name": "tokio", "kind": kind }]);
            core_dependencies(&[json!({ "name": "dispatcher-core", "dependencies": dependencies })])
        };
        assert!(core(json!("dev")).is_ok());
        assert!(core(Value::Null).unwrap_err().to_string().contains(r#"["tokio"]"#));
    }

    #[test]
    fn snippets_are_checked_at_any_depth_of_the_docs_except_in_the_guides() {
        let root = tempfile::tempdir().unwrap();
        let checked = ["CONTRIBUTING.md", "README.md", "docs/a/b/deep.md", "docs/top.md"];
        let path = |name| root.path().join(name);
        for name in checked.into_iter().chain(["docs/guides/task.md", "docs/a/chart.svg"]) {
            fs::create_dir_all(path(name).parent().unwrap()).unwrap();
            fs::write(path(name), "").unwrap();
        }
        assert_eq!(pages_with_snippets(root.path()).unwrap(), checked.map(path));
    }
}
