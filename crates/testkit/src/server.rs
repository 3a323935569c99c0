//! One server process that can be stopped and started again on the same port.

use std::process::Command;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::programs::{Launch, Package, Running};
use crate::{Signal, eventually};

pub(crate) struct Server {
    pub(crate) port: u16,
    package: &'static Package,
    launch: Launch,
    running: Mutex<Option<Running>>,
}

impl Server {
    pub(crate) fn new(package: &'static Package, port: u16, launch: Launch) -> Self {
        Self { port, package, launch, running: Mutex::new(None) }
    }

    /// The same program on the same port and data, without the arguments that begin like these.
    pub(crate) fn without(&self, prefixes: &[&str]) -> Self {
        let mut launch = self.launch.clone();
        launch.args.retain(|arg| !prefixes.iter().any(|prefix| arg.starts_with(prefix)));
        Self::new(self.package, self.port, launch)
    }

    /// What follows `prefix` in one of its arguments.
    pub(crate) fn argument(&self, prefix: &str) -> Option<&str> {
        self.launch.args.iter().find_map(|arg| arg.strip_prefix(prefix))
    }

    /// Starts it unless it runs, and waits until it listens.
    pub(crate) async fn start(&self) {
        let mut slot = self.running.lock().await;
        let running = match slot.take() {
            Some(running) => running,
            None => self.package.launch(&self.launch).await,
        };
        let program = self.launch.program;
        eventually(&format!("{program} to listen on port {}", self.port), async || {
            assert!(running.ended().await.is_none(), "{program} ended while it was starting");
            TcpStream::connect(("127.0.0.1", self.port)).await
        })
        .await;
        *slot = Some(running);
    }

    /// Sends `signal` and waits for the end. A server that is down stays down.
    pub(crate) async fn end(&self, signal: Signal) {
        if let Some(running) = self.running.lock().await.take() {
            running.signal(signal).await;
            eventually("a server to end", async || running.ended().await).await;
        }
    }

    pub(crate) async fn signal(&self, signal: Signal) {
        self.running.lock().await.as_ref().expect("a running server").signal(signal).await;
    }

    pub(crate) async fn output(&self) -> String {
        self.running.lock().await.as_ref().expect("a running server").output().await
    }
}

/// The processor time that the running servers have used. It is unknown for a container.
pub(crate) async fn cpu_time(servers: &[Server]) -> Option<Duration> {
    let mut total = Duration::ZERO;
    for server in servers {
        match server.running.lock().await.as_ref() {
            Some(Running::Process(process)) => total += process.cpu_time()?,
            Some(Running::Container(_)) => return None,
            None => {}
        }
    }
    Some(total)
}

/// Copies all that is in the folder `from` into the folder `to`.
pub(crate) fn copy_files(from: &str, to: &str) {
    let status = Command::new("cp").args(["-R", &format!("{from}/."), to]).status();
    assert!(status.expect("cp").success(), "cannot copy {from} to {to}");
}

/// Guards the faults: other tests rely on a shared server.
pub(crate) fn owned<T>(servers: T, shared: bool) -> T {
    assert!(
        !shared,
        "a shared server must not be disturbed: start one of your own, or use a Proxy"
    );
    servers
}
