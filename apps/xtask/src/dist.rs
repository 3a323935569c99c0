//! `cargo xtask dist`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::write::GzEncoder;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::cargo;

const PROGRAMS: [&str; 2] = ["dispatcherd", "queryd"];
const SHELLS: [&str; 3] = ["bash", "fish", "zsh"];
const MANUAL: [&str; 4] = ["CHANGELOG.md", "README.md", "deploy", "docs"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
}

/// Writes the archive and its checksum to `dist` in the target folder.
pub(crate) fn run(args: &Args) -> Result<()> {
    let programs = build(&args.profile)?;
    let host = cargo::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let name = format!("dispatcher-{}-{}", env!("CARGO_PKG_VERSION"), host.trim());
    // A program is in <target>/<profile>.
    let folder = programs[0].ancestors().nth(2).context("no target folder")?.join("dist");
    fs::create_dir_all(&folder)?;

    let mut archive = Archive::new(&name);
    for (program, path) in PROGRAMS.iter().zip(&programs) {
        archive.add(format!("bin/{program}"), 0o755, &fs::read(path)?)?;
        for shell in SHELLS {
            let script = cargo::read(Command::new(path).args(["completions", shell]))?;
            archive.add(format!("completions/{program}.{shell}"), 0o644, script.as_bytes())?;
        }
    }
    for path in MANUAL {
        archive.add_tree(cargo::root(), Path::new(path))?;
    }
    let bytes = archive.finish()?;

    let (file, digest) = (format!("{name}.tar.gz"), hex::encode(Sha256::digest(&bytes)));
    fs::write(folder.join(&file), bytes)?;
    writeln!(File::create(folder.join(format!("{file}.sha256")))?, "{digest}  {file}")?;
    println!("{}", folder.join(file).display());
    Ok(())
}

/// Names the packages, so that the programs get no feature that only a test asks for.
fn build(profile: &str) -> Result<Vec<PathBuf>> {
    let mut build = cargo::command(&["build", "--locked", "--profile", profile]);
    build.arg("--message-format=json-render-diagnostics");
    let output = cargo::read(build.args(PROGRAMS.iter().flat_map(|name| ["--package", name])))?;
    let messages: Vec<Value> = output.lines().filter_map(|line| line.parse().ok()).collect();
    let find = |name: &&str| {
        let own = messages.iter().filter(|message| message["target"]["name"] == *name);
        let path = own.filter_map(|message| message["executable"].as_str()).next();
        path.map(PathBuf::from).with_context(|| format!("cargo built no {name}"))
    };
    PROGRAMS.iter().map(find).collect()
}

/// The same files always give the same bytes: no owner or time of the builder's goes in.
struct Archive {
    top: PathBuf,
    tar: tar::Builder<GzEncoder<Vec<u8>>>,
}

impl Archive {
    fn new(top: &str) -> Self {
        let gzip = GzEncoder::new(Vec::new(), flate2::Compression::default());
        Self { top: top.into(), tar: tar::Builder::new(gzip) }
    }

    fn add(&mut self, path: impl AsRef<Path>, mode: u32, content: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        // Some versions of tar warn of a time of zero.
        header.set_mtime(1_000_000_000);
        Ok(self.tar.append_data(&mut header, self.top.join(path), content)?)
    }

    fn add_tree(&mut self, root: &Path, path: &Path) -> Result<()> {
        let source = root.join(path);
        ensure!(source.exists(), "{} is missing", source.display());
        if !source.is_dir() {
            return self.add(path, 0o644, &fs::read(source)?);
        }
        let names = source.read_dir()?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|name| self.add_tree(root, &path.join(name)))
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(self.tar.into_inner()?.finish()?)
    }
}

#[cfg(test)]
mod tests {
    use dispatcher_testkit::Scratch;

    use super::*;

    #[test]
    fn the_systems_tar_unpacks_a_program_that_runs_beside_the_deployment_files() {
        let mut archive = Archive::new("top");
        archive.add("bin/hello", 0o755, b"#!/bin/sh\necho hello\n").unwrap();
        archive.add_tree(cargo::root(), Path::new("deploy")).unwrap();
        let folder = Scratch::new("dist");
        let file = folder.write("top.tar.gz", archive.finish().unwrap());

        cargo::run(Command::new("tar").arg("-xzf").arg(file).arg("-C").arg(folder.path())).unwrap();

        let top = folder.path().join("top");
        assert_eq!(cargo::read(&mut Command::new(top.join("bin/hello"))).unwrap(), "hello\n");
        assert!(top.join("deploy/systemd/queryd.service").is_file());
    }
}
