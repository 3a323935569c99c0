//! Real RabbitMQ brokers.

mod client;
mod consumer;
mod delivery;
mod deploy;
mod streams;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use url::Url;

pub use self::client::Amqp;
pub use self::consumer::Consumer;
pub use self::delivery::Delivery;
use self::deploy::Deployment;
pub use self::deploy::RabbitOptions;
use crate::programs::variable;
use crate::server::{Server, copy_files, cpu_time, owned};
use crate::{Authority, Proxy, Scratch, Signal, eventually};

/// The environment variable that names a broker for the tests to share.
pub const RABBITMQ_URI_VARIABLE: &str = "DISPATCHER_TEST_RABBITMQ_URI";
/// The environment variable that names the stream port of that broker.
pub const RABBITMQ_STREAM_URI_VARIABLE: &str = "DISPATCHER_TEST_RABBITMQ_STREAM_URI";

/// A broker or a cluster. One that a test has started ends when it is dropped.
pub struct Rabbit {
    uris: Vec<String>,
    stream_uris: Vec<String>,
    shared: bool,
    deployment: Option<Deployment>,
}

impl Rabbit {
    /// The broker that tests share. Use unique names, and no faults but through a [`Proxy`].
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Rabbit> = OnceCell::const_new();
        let find = async || match variable(RABBITMQ_URI_VARIABLE) {
            Some(uri) => {
                let stream_uris = Vec::from_iter(variable(RABBITMQ_STREAM_URI_VARIABLE));
                Self { uris: vec![uri], stream_uris, shared: true, deployment: None }
            }
            None => Self { shared: true, ..Self::start(RabbitOptions::new().streams()).await },
        };
        SHARED.get_or_init(find).await
    }

    /// Starts a broker for one test, and waits until it takes connections.
    pub async fn start(options: RabbitOptions) -> Self {
        let deployment = Box::pin(options.deploy()).await;
        let uri = |node: &Server| format!("amqp://guest:guest@127.0.0.1:{}/%2f", node.port);
        let uris = deployment.nodes.iter().map(uri).collect();
        let stream_uri = |port| format!("rabbitmq-stream://guest:guest@127.0.0.1:{port}/%2f");
        let stream_uris = deployment.stream_ports.iter().map(stream_uri).collect();
        let rabbit = Self { uris, stream_uris, shared: false, deployment: Some(deployment) };
        // Nodes that start together can each form a cluster of their own.
        for index in 0..rabbit.uris.len() {
            rabbit.start_node(index).await;
        }
        rabbit
    }

    /// The first node's URI, with every right and no TLS.
    pub fn uri(&self) -> String {
        self.uris[0].clone()
    }

    /// The URI of each node.
    pub fn uris(&self) -> Vec<String> {
        self.uris.clone()
    }

    /// The first node's `amqps://` URI, for a broker with TLS.
    pub fn tls_uri(&self) -> String {
        let port = self.deployment().tls_ports.first().expect("a broker with TLS");
        format!("amqps://guest:guest@localhost:{port}/%2f")
    }

    /// The authority behind the certificates of a broker with TLS.
    pub fn authority(&self) -> &Authority {
        self.deployment().authority.as_ref().expect("a broker with TLS")
    }

    /// The first node's `host:port`.
    pub fn address(&self) -> String {
        address(&self.uris[0])
    }

    /// A new proxy for the first node. Connect with [`Self::uri_via`].
    pub fn proxy(&self) -> Proxy {
        Proxy::start(self.address())
    }

    /// A new proxy for each node.
    pub fn proxies(&self) -> Vec<Proxy> {
        self.uris.iter().map(|uri| Proxy::start(address(uri))).collect()
    }

    /// A URI that goes through `proxy`.
    pub fn uri_via(&self, proxy: &Proxy) -> String {
        via(&self.uris[0], proxy)
    }

    /// A new connection to the first node.
    pub async fn client(&self) -> Amqp {
        Amqp::connect(&self.uris[0]).await
    }

    /// Starts to collect the messages of `queue`, from whichever node answers.
    pub fn consume(&self, queue: &str) -> Consumer {
        Consumer::start(self.uris(), queue)
    }

    /// Runs `rabbitmqctl` on the first node to a successful end, and returns its output.
    pub async fn ctl(&self, args: &[&str]) -> String {
        self.deployment().ctl(args).await
    }

    /// Adds a user with the given configure, write and read patterns on `vhost`.
    pub async fn add_user(&self, user: &str, password: &str, vhost: &str, patterns: [&str; 3]) {
        self.ctl(&["add_user", "--", user, password]).await;
        self.ctl(&[&["set_permissions", "-p", vhost, user], &patterns[..]].concat()).await;
    }

    /// Adds a virtual host on which `guest` has every right.
    pub async fn add_vhost(&self, vhost: &str) {
        self.ctl(&["add_vhost", vhost]).await;
        self.ctl(&["set_permissions", "-p", vhost, "guest", ".*", ".*", ".*"]).await;
    }

    /// Raises or clears a memory alarm, which blocks every connection that publishes.
    pub async fn alarm(&self, raised: bool) {
        let node = &self.nodes()[0];
        let notice =
            if raised { "memory resource limit alarm set" } else { "alarm cleared across" };
        let notices = async || node.output().await.matches(notice).count();
        let before = notices().await;
        self.ctl(&["set_vm_memory_high_watermark", if raised { "0.000001" } else { "0.6" }]).await;
        eventually(notice, async || notices().await > before).await;
    }

    /// Suspends or resumes the process of a queue in the default virtual host. A suspended queue
    /// answers nothing, while the broker goes on reading its connections.
    pub async fn suspend_queue(&self, queue: &str, suspended: bool) {
        let verb = if suspended { "suspend" } else { "resume" };
        let name = format!(r#"rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)"#);
        let call =
            format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), sys:{verb}(amqqueue:get_pid(Q)).");
        self.ctl(&["eval", &call]).await;
    }

    /// Shuts every node down cleanly.
    pub async fn stop(&self) {
        for node in self.nodes() {
            node.end(Signal::SIGTERM).await;
        }
    }

    /// Kills every node.
    pub async fn kill(&self) {
        join_all(self.nodes().iter().map(|node| node.end(Signal::SIGKILL))).await;
    }

    /// Shuts down the nodes that run, and starts all of them on their data.
    pub async fn restart(&self) {
        self.stop().await;
        join_all((0..self.uris.len()).map(|index| self.start_node(index))).await;
    }

    /// Kills one node.
    pub async fn kill_node(&self, index: usize) {
        self.nodes()[index].end(Signal::SIGKILL).await;
    }

    /// Starts a node that is down, and waits until it takes connections.
    pub async fn start_node(&self, index: usize) {
        self.nodes()[index].start().await;
        Amqp::connect(&self.uris[index]).await;
        // The broker can open its other ports after its plain one.
        let Deployment { tls_ports, stream_ports, stream_tls_ports, .. } = self.deployment();
        for ports in [tls_ports, stream_ports, stream_tls_ports] {
            let Some(&port) = ports.get(index) else { continue };
            let connect = async || TcpStream::connect(("127.0.0.1", port)).await;
            eventually(&format!("the broker's port {port}"), connect).await;
        }
    }

    /// Suspends every node. Their connections stay open and silent.
    pub async fn freeze(&self) {
        join_all(self.nodes().iter().map(|node| node.signal(Signal::SIGSTOP))).await;
    }

    /// Lets every node run again.
    pub async fn thaw(&self) {
        join_all(self.nodes().iter().map(|node| node.signal(Signal::SIGCONT))).await;
    }

    /// Copies the nodes' files while they are shut down, and starts them again.
    pub async fn back_up(&self) -> Scratch {
        let backup = Scratch::new("backup");
        self.stop().await;
        copy_files(&self.deployment().data_folder, &backup.path().to_string_lossy());
        self.restart().await;
        backup
    }

    /// Kills the nodes, and starts them on the files of a [backup](Self::back_up).
    pub async fn restore_backup(&self, backup: &Scratch) {
        let data = &self.deployment().data_folder;
        self.kill().await;
        std::fs::remove_dir_all(data).expect("a data folder");
        copy_files(&backup.path().to_string_lossy(), data);
        self.restart().await;
    }

    /// The processor time that the nodes have used. It is unknown for a container.
    pub async fn cpu_time(&self) -> Option<Duration> {
        cpu_time(self.nodes()).await
    }

    fn nodes(&self) -> &[Server] {
        &self.deployment().nodes
    }

    fn deployment(&self) -> &Deployment {
        owned(self.deployment.as_ref(), self.shared).expect("a broker of the test's own")
    }
}

fn via(uri: &str, proxy: &Proxy) -> String {
    let mut url = Url::parse(uri).expect("a broker's URI");
    url.set_host(Some("127.0.0.1")).expect("a host");
    url.set_port(Some(proxy.port())).expect("a port");
    url.into()
}

fn address(uri: &str) -> String {
    let url = Url::parse(uri).expect("an AMQP URI");
    format!("{}:{}", url.host_str().expect("a host"), url.port().unwrap_or(5672))
}
