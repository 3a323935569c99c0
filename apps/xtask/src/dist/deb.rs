//! The Debian package. Its scripts and its description are in deploy/debian.

use std::fs;
use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result};
use dispatcher_testkit::Scratch;
use flate2::Compression;

use super::contents::{Program, VERSION, add_manual};
use super::tree::{MODIFIED, Tree, gzip};
use crate::cargo;

/// What the package says of the system that its programs were built for.
pub(super) struct Platform {
    pub(super) architecture: String,
    /// The packages of the shared libraries, as in a `Depends` field.
    pub(super) libraries: String,
}

impl Platform {
    /// Returns `None` on a system without Debian's tools.
    pub(super) fn detect(programs: &[Program]) -> Result<Option<Self>> {
        if Command::new("dpkg-shlibdeps").arg("--version").output().is_err() {
            return Ok(None);
        }
        // dpkg-shlibdeps expects the folders of a Debian build, with the programs in their package.
        let folder = Scratch::new("shlibdeps");
        let package = folder.path().join("debian/dispatcher");
        fs::create_dir_all(package.join("DEBIAN"))?;
        folder.write("debian/control", "Source: dispatcher\n");
        let mut shlibdeps = Command::new("dpkg-shlibdeps");
        shlibdeps.arg("-O");
        for program in programs {
            fs::copy(&program.path, package.join(program.name))?;
            shlibdeps.arg(package.join(program.name));
        }
        let output = cargo::read(shlibdeps.current_dir(folder.path()))?;
        let libraries = output.trim().strip_prefix("shlibs:Depends=");
        let libraries = libraries.context("dpkg-shlibdeps found no libraries")?.to_owned();
        let architecture = cargo::read(Command::new("dpkg").arg("--print-architecture"))?;
        Ok(Some(Self { architecture: architecture.trim().to_owned(), libraries }))
    }

    pub(super) fn file_name(&self) -> String {
        format!("dispatcher_{}_{}.deb", version(), self.architecture)
    }
}

/// A .deb is an `ar` archive of three members, in this order.
pub(super) fn package(
    programs: &[Program],
    platform: &Platform,
    maintainer: &str,
) -> Result<Vec<u8>> {
    let data = data(programs)?;
    let members = [
        ("debian-binary", b"2.0\n".to_vec()),
        ("control.tar.gz", control(&data, platform, maintainer)?.to_tar_gz()?),
        ("data.tar.gz", data.to_tar_gz()?),
    ];
    let mut ar = b"!<arch>\n".to_vec();
    for (name, content) in members {
        let (owner, group, mode, size) = (0, 0, "100644", content.len());
        writeln!(ar, "{name:<16}{MODIFIED:<12}{owner:<6}{group:<6}{mode:<8}{size:<10}`")?;
        ar.extend(content);
        // Each member starts at an even offset.
        ar.resize(ar.len().next_multiple_of(2), b'\n');
    }
    Ok(ar)
}

fn data(programs: &[Program]) -> Result<Tree> {
    let mut tree = Tree::default();
    for program in programs {
        let name = program.name;
        tree.add_executable(format!("usr/bin/{name}"), fs::read(&program.path)?);
        let page = gzip(program.man_page()?.as_bytes(), Compression::best())?;
        tree.add(format!("usr/share/man/man1/{name}.1.gz"), page);
        for (shell, path) in [
            ("bash", format!("usr/share/bash-completion/completions/{name}")),
            ("fish", format!("usr/share/fish/vendor_completions.d/{name}.fish")),
            ("zsh", format!("usr/share/zsh/vendor-completions/_{name}")),
        ] {
            tree.add(path, program.completions(shell)?);
        }
        let unit =
            read(&format!("systemd/{name}.service"))?.replace("/usr/local/bin/", "/usr/bin/");
        tree.add(format!("usr/lib/systemd/system/{name}.service"), unit);
    }
    tree.add("etc/dispatcherd/dispatcher.toml", read("dispatcher.toml")?);
    tree.add("etc/queryd/queryd.toml", read("queryd.toml")?);
    tree.add("usr/lib/systemd/system-preset/80-dispatcher.preset", read("debian/preset")?);
    tree.add("usr/share/lintian/overrides/dispatcher", read("debian/lintian-overrides")?);
    add_manual(&mut tree, "usr/share/doc/dispatcher")?;
    Ok(tree)
}

fn control(data: &Tree, platform: &Platform, maintainer: &str) -> Result<Tree> {
    let mut tree = Tree::default();
    let fields = read("debian/control")?
        .replace("${version}", &version())
        .replace("${architecture}", &platform.architecture)
        .replace("${libraries}", &platform.libraries)
        .replace("${size}", &data.kibibytes().to_string())
        .replace("${maintainer}", maintainer);
    tree.add("control", fields);
    let configs = data.paths().filter(|path| path.starts_with("etc"));
    tree.add("conffiles", configs.map(|path| format!("/{}\n", path.display())).collect::<String>());
    for script in ["postinst", "prerm", "postrm"] {
        tree.add_executable(script, read(&format!("debian/{script}"))?);
    }
    Ok(tree)
}

/// Debian sorts `1.0.0~rc.1` before `1.0.0`, as Cargo does `1.0.0-rc.1`.
fn version() -> String {
    VERSION.replace('-', "~")
}

fn read(name: &str) -> Result<String> {
    let path = cargo::root().join("deploy").join(name);
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}
