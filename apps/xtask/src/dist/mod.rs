//! `cargo xtask dist`: the release archive and the Debian package.

mod contents;
mod deb;
mod tree;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use self::contents::{Program, VERSION, add_manual};
use self::tree::Tree;
use crate::cargo;

const PROGRAMS: [&str; 2] = ["dispatcherd", "queryd"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
    /// The Debian package's Maintainer field, as `Name <address>`
    #[arg(long, default_value = "The dispatcher project <dispatcher@example.invalid>")]
    maintainer: String,
}

/// Writes the packages and their checksums to `dist` in the target folder.
pub(crate) fn run(args: &Args) -> Result<()> {
    let programs = build(&args.profile)?;
    // A program is in <target>/<profile>.
    let folder = programs[0].path.ancestors().nth(2).context("no target folder")?.join("dist");
    fs::create_dir_all(&folder)?;

    let host = cargo::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let name = format!("dispatcher-{VERSION}-{}", host.trim());
    write(&folder, &format!("{name}.tar.gz"), &archive(&name, &programs)?)?;

    match deb::Platform::detect(&programs)? {
        Some(platform) => {
            let package = deb::package(&programs, &platform, &args.maintainer)?;
            write(&folder, &platform.file_name(), &package)
        }
        None => {
            eprintln!("No .deb was written: that needs Debian or Ubuntu, with dpkg-dev installed.");
            Ok(())
        }
    }
}

/// Names the packages, so that the programs get no feature that only a test asks for.
fn build(profile: &str) -> Result<Vec<Program>> {
    let mut build = cargo::command(&["build", "--locked", "--profile", profile]);
    build.args(PROGRAMS.iter().flat_map(|name| ["--package", name]));
    let paths = cargo::executables(&mut build, PROGRAMS)?;
    Ok(PROGRAMS.into_iter().zip(paths).map(|(name, path)| Program { name, path }).collect())
}

fn archive(top: &str, programs: &[Program]) -> Result<Vec<u8>> {
    let mut tree = Tree::default();
    for program in programs {
        let name = program.name;
        tree.add_executable(format!("{top}/bin/{name}"), fs::read(&program.path)?);
        tree.add(format!("{top}/man/{name}.1"), program.man_page()?);
        for shell in ["bash", "fish", "zsh"] {
            tree.add(format!("{top}/completions/{name}.{shell}"), program.completions(shell)?);
        }
    }
    add_manual(&mut tree, top)?;
    tree.to_tar_gz()
}

fn write(folder: &Path, name: &str, content: &[u8]) -> Result<()> {
    let digest = hex::encode(Sha256::digest(content));
    fs::write(folder.join(name), content)?;
    fs::write(folder.join(format!("{name}.sha256")), format!("{digest}  {name}\n"))?;
    println!("{}", folder.join(name).display());
    Ok(())
}

#[cfg(test)]
mod tests;
