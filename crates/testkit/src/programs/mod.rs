//! Finds the servers' programs: on PATH, from conda-forge, or in a container image.

pub(crate) mod cache;
mod conda;
mod container;
mod launch;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::OnceCell;

use self::container::Container;
use self::launch::folder_on_path;
pub(crate) use self::launch::{Launch, variable};
use crate::{Process, Signal};

/// The path of the program `name`: the one on PATH, or else `version` of conda-forge's package of
/// that name, which is installed into the cache. The error says what to install.
pub fn tool(name: &str, version: &str) -> Result<PathBuf, String> {
    let folder = folder_on_path(name).or_else(|| conda::install(name, version, name));
    Ok(folder.ok_or_else(|| not_found(name, name))?.join(name))
}

pub(crate) static MONGODB: Package = Package {
    name: "mongodb",
    program: "mongod",
    image: Some("mongo"),
    default_version: "8.0",
    version_variable: "DISPATCHER_TEST_MONGODB_VERSION",
    source: OnceCell::const_new(),
};

pub(crate) static RABBITMQ: Package = Package {
    name: "rabbitmq-server",
    program: "rabbitmq-server",
    image: Some("rabbitmq"),
    default_version: "4.2",
    version_variable: "DISPATCHER_TEST_RABBITMQ_VERSION",
    source: OnceCell::const_new(),
};

pub(crate) static NODE: Package = Package {
    name: "nodejs",
    program: "npm",
    image: None,
    default_version: "22",
    version_variable: "DISPATCHER_TEST_NODE_VERSION",
    source: OnceCell::const_new(),
};

pub(crate) struct Package {
    /// Its name on conda-forge.
    name: &'static str,
    /// The program whose presence shows that it is installed.
    program: &'static str,
    image: Option<&'static str>,
    default_version: &'static str,
    version_variable: &'static str,
    source: OnceCell<Source>,
}

enum Source {
    Folder(PathBuf),
    /// With its tag.
    Image(String),
}

pub(crate) enum Running {
    Process(Process),
    Container(Container),
}

impl Package {
    pub(crate) async fn launch(&'static self, launch: &Launch) -> Running {
        match self.source().await {
            Source::Folder(_) => {
                allow_many_files();
                let mut command = self.command(launch.program).await;
                Running::Process(Process::spawn(
                    command.args(&launch.args).envs(launch.env.clone()),
                ))
            }
            Source::Image(image) => {
                let container = Container::start(image, launch).await;
                Running::Container(container.expect("a container"))
            }
        }
    }

    /// A command for one of the package's programs, which finds the others on its PATH.
    pub(crate) async fn command(&'static self, program: &str) -> Command {
        let mut command = Command::new(program);
        if let Source::Folder(folder) = self.source().await {
            let inherited = env::var_os("PATH").unwrap_or_default();
            let folders = [folder.clone()].into_iter().chain(env::split_paths(&inherited));
            command.env("PATH", env::join_paths(folders).expect("a valid PATH"));
        }
        command
    }

    async fn source(&'static self) -> &'static Source {
        self.source.get_or_init(|| self.find()).await
    }

    async fn find(&'static self) -> Source {
        let chosen = variable("DISPATCHER_TEST_SOURCE");
        assert!(
            matches!(chosen.as_deref(), None | Some("path" | "docker" | "conda")),
            "DISPATCHER_TEST_SOURCE must be path, docker or conda"
        );
        // It chooses among the servers' sources; Node has no image.
        let chosen = chosen.filter(|_| self.image.is_some());
        let allowed = |source| chosen.as_deref().is_none_or(|chosen| chosen == source);

        // What is on PATH may be any version, so asking for one passes it over.
        if allowed("path")
            && variable(self.version_variable).is_none()
            && let Some(folder) = folder_on_path(self.program)
        {
            return Source::Folder(self.past_wrappers(folder));
        }
        let install = || conda::install(self.name, &self.version(), self.program);
        if allowed("conda")
            && let Some(folder) = tokio::task::spawn_blocking(install).await.expect("an install")
        {
            return Source::Folder(folder);
        }
        if allowed("docker")
            && let Some(image) = self.image.map(|name| format!("{name}:{}", self.version()))
            && Container::works(&image).await
        {
            return Source::Image(image);
        }
        panic!("{}", not_found(self.program, self.name));
    }

    /// The Debian and RPM packages put wrappers on PATH that switch to the system's broker user.
    fn past_wrappers(&self, folder: PathBuf) -> PathBuf {
        let real = Path::new("/usr/lib/rabbitmq/bin");
        let wrapped = folder.ends_with("sbin") && real.join(self.program).is_file();
        if wrapped { real.to_owned() } else { folder }
    }

    fn version(&self) -> String {
        variable(self.version_variable).unwrap_or_else(|| self.default_version.to_owned())
    }
}

impl Running {
    pub(crate) async fn signal(&self, signal: Signal) {
        match self {
            Self::Process(process) => process.signal(signal),
            Self::Container(container) => container.signal(signal).await,
        }
    }

    /// Whether it succeeded, or `None` while it runs.
    pub(crate) async fn ended(&self) -> Option<bool> {
        match self {
            Self::Process(process) => process.status().map(|status| status.success()),
            Self::Container(container) => container.ended().await,
        }
    }

    pub(crate) async fn output(&self) -> String {
        match self {
            Self::Process(process) => process.output(),
            Self::Container(container) => container.output().await,
        }
    }
}

fn not_found(program: &str, package: &str) -> String {
    format!(
        "cannot find {program}. Put {program} on PATH, or install micromamba, mamba, conda or pixi, \
         and {package} is fetched from conda-forge. See docs/design/testing.md"
    )
}

/// MongoDB keeps a file open for each collection and index, and aborts at the limit that it
/// inherits. The usual 1,024 would not last through the tests.
fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // A system that refuses may still have enough.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(64_000)), hard);
    }
}
