//! Runs a server's program from its official image.
//!
//! The container shares the host's network, user and temporary folder, so that the same arguments
//! serve as for a local program.

use std::os::unix::fs::MetadataExt;

use testcontainers::core::Mount;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt, TestcontainersError};

use super::launch::{Launch, folder_on_path};
use crate::watchdog::Watchdog;
use crate::{Signal, eventually, unique};

pub(crate) struct Container {
    container: ContainerAsync<GenericImage>,
    _watchdog: Watchdog,
}

impl Container {
    /// Whether an engine answers and runs the image. Only Linux lends a container its loopback, and
    /// the clean-up needs the `docker` command.
    pub(super) async fn works(image: &str, tag: &str) -> bool {
        if !cfg!(target_os = "linux") || folder_on_path("docker").is_none() {
            return false;
        }
        let launch = Launch { program: "true", args: Vec::new(), env: Vec::new() };
        let Ok(container) = Self::start(image, tag, &launch).await else { return false };
        eventually("a trial container to end", async || container.ended().await).await
    }

    pub(super) async fn start(
        image: &str,
        tag: &str,
        launch: &Launch,
    ) -> Result<Self, TestcontainersError> {
        let name = unique("dispatcher-testkit");
        let watchdog = Watchdog::new(r#"docker rm --force --volumes "$1""#, &name);
        let owner = tempfile::tempfile()?.metadata()?;
        let temporary = std::env::temp_dir().display().to_string();
        let mut request = GenericImage::new(image, tag)
            .with_entrypoint(launch.program)
            .with_cmd(launch.args.clone())
            .with_container_name(name)
            .with_network("host")
            .with_user(format!("{}:{}", owner.uid(), owner.gid()))
            .with_mount(Mount::bind_mount(&temporary, &temporary));
        for (name, value) in &launch.env {
            request = request.with_env_var(*name, value);
        }
        Ok(Self { container: request.start().await?, _watchdog: watchdog })
    }

    pub(super) async fn signal(&self, signal: Signal) {
        let outcome = match signal {
            Signal::SIGSTOP => self.container.pause().await,
            Signal::SIGCONT => self.container.unpause().await,
            Signal::SIGKILL => self.container.stop_with_timeout(Some(0)).await,
            _ => self.container.stop_with_timeout(Some(60)).await,
        };
        outcome.expect("a container that takes signals");
    }

    pub(super) async fn ended(&self) -> Option<bool> {
        self.container.exit_code().await.expect("a container's state").map(|code| code == 0)
    }

    pub(super) async fn output(&self) -> String {
        let mut bytes = self.container.stdout_to_vec().await.unwrap_or_default();
        bytes.extend(self.container.stderr_to_vec().await.unwrap_or_default());
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
