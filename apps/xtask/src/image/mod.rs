//! `cargo xtask image`: builds deploy/Dockerfile, and runs both images against real servers.

mod buildah;
mod smoke_test;
mod stand_ins;

use anyhow::{Result, bail};

use self::buildah::{Container, DOCKERFILE};
use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
    /// Makes the base images from debootstrap and this machine's Rust toolchain instead of pulling
    /// them. Needs root. The results trust this machine's CAs, so do not publish them
    #[arg(long)]
    stand_in_bases: bool,
    /// Runs the images that an earlier run built
    #[arg(long)]
    no_build: bool,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    buildah::ensure_installed()?;
    // A tag of their own keeps images with stand-in bases from being pushed by mistake.
    let tag = if args.stand_in_bases { "stand-in" } else { env!("CARGO_PKG_VERSION") };
    let images = ["dispatcherd", "queryd"].map(|name| (name, format!("localhost/{name}:{tag}")));
    if !args.no_build {
        let mut arguments = vec![format!("PROFILE={}", args.profile)];
        if args.stand_in_bases {
            arguments.extend(stand_ins::build_arguments()?);
        }
        images.iter().try_for_each(|(target, image)| build(target, image, &arguments))?;
    }

    let [(_, dispatcherd), (_, queryd)] = &images;
    let containers = (Container::create(dispatcherd)?, Container::create(queryd)?);
    // Dropping the test kills its processes, so that the containers can be removed.
    tokio::select! {
        biased;
        () = dispatcher_bus::stop_signal()? => bail!("interrupted"),
        outcome = Box::pin(smoke_test::run(&containers.0, &containers.1)) => outcome?,
    }
    println!("{dispatcherd} and {queryd} work, and are in buildah's storage");
    Ok(())
}

fn build(target: &str, image: &str, arguments: &[String]) -> Result<()> {
    let mut build = buildah::isolated("build");
    build.args(buildah::limits()?);
    build.args(["--layers", "--force-rm"]);
    build.args(["--file", DOCKERFILE, "--target", target, "--tag", image]);
    // Older versions of buildah do not look for this file, and would copy the target folder.
    build.args(["--ignorefile", &format!("{DOCKERFILE}.dockerignore")]);
    build.args(arguments.iter().flat_map(|argument| ["--build-arg", argument]));
    cargo::run(build.arg(".").current_dir(cargo::root()))
}
