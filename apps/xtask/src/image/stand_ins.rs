//! Stand-ins for the Dockerfile's base images, for a machine that reaches no image registry.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use dispatcher_testkit::Scratch;

use super::buildah::{self, Container, DOCKERFILE};
use crate::cargo;

const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Makes the stand-ins that buildah does not have yet, and returns the arguments that select them.
pub(super) fn build_arguments() -> Result<[String; 2]> {
    let dockerfile = fs::read_to_string(cargo::root().join(DOCKERFILE))?;
    let release = debian_release(&dockerfile).context("the Dockerfile names no Debian release")?;
    let rustc = cargo::read(Command::new("rustc").arg("--version"))?;
    let version = rustc.split(' ').nth(1).context("rustc printed no version")?;

    let debian = format!("localhost/stand-in-debian:{release}");
    if !exists(&debian)? {
        make_debian(release, &debian)?;
    }
    let rust = format!("localhost/stand-in-rust:{version}-{release}");
    if !exists(&rust)? {
        make_rust(&debian, &rust)?;
    }
    Ok([format!("BUILD_IMAGE={rust}"), format!("RUNTIME_IMAGE={debian}")])
}

fn debian_release(dockerfile: &str) -> Option<&str> {
    let image = dockerfile.lines().find_map(|line| line.strip_prefix("ARG RUNTIME_IMAGE="))?;
    image.rsplit_once("debian:")?.1.strip_suffix("-slim")
}

fn exists(image: &str) -> Result<bool> {
    let mut inspect = buildah::command(&["inspect", "--type", "image", image]);
    Ok(inspect.stdout(Stdio::null()).stderr(Stdio::null()).status()?.success())
}

/// Like Debian's own image, this is the variant `minbase`, which has no CA certificates.
fn make_debian(release: &str, image: &str) -> Result<()> {
    let folder = Scratch::new("debootstrap");
    let root = folder.path().join("root");
    cargo::run(Command::new("debootstrap").args(["--variant=minbase", release]).arg(&root))
        .context("--stand-in-bases needs debootstrap, root and a Debian mirror")?;
    fs::remove_dir_all(root.join("var/cache/apt"))?;

    let container = Container::create("scratch")?;
    copy(&container, &root, "/")?;
    commit(&container, "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", image)
}

fn make_rust(debian: &str, image: &str) -> Result<()> {
    let container = Container::create(debian)?;
    let install = "apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev";
    cargo::run(container.run(&[]).args(["sh", "-c", install]))?;
    // Cargo then trusts what this machine trusts, which matters behind a proxy.
    copy(&container, Path::new(CA_BUNDLE), CA_BUNDLE)?;
    let toolchain = cargo::read(Command::new("rustc").args(["--print", "sysroot"]))?;
    for folder in ["bin", "lib"] {
        let source = Path::new(toolchain.trim()).join(folder);
        copy(&container, &source, &format!("/usr/local/{folder}"))?;
    }
    // The Dockerfile's cache mount expects the crates where Rust's own image keeps them.
    commit(&container, "CARGO_HOME=/usr/local/cargo", image)
}

fn copy(container: &Container, source: &Path, destination: &str) -> Result<()> {
    let mut copy = buildah::command(&["copy", "--quiet", container.name()]);
    cargo::run(copy.arg(source).arg(destination))
}

fn commit(container: &Container, variable: &str, image: &str) -> Result<()> {
    cargo::run(&mut buildah::command(&["config", "--env", variable, container.name()]))?;
    cargo::run(&mut buildah::command(&["commit", "--quiet", container.name(), image]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dockerfile_builds_with_the_workspaces_rust_on_the_release_that_it_runs_on() {
        let dockerfile = fs::read_to_string(cargo::root().join(DOCKERFILE)).unwrap();
        let release = debian_release(&dockerfile).unwrap();
        let expected = format!("/rust:{}-{release}\n", env!("CARGO_PKG_RUST_VERSION"));
        assert!(dockerfile.contains(&expected), "BUILD_IMAGE should end in {expected}");
    }
}
