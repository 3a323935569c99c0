//! Lays out the files, ports and environment of private RabbitMQ nodes.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::programs::{Launch, RABBITMQ};
use crate::server::Server;
use crate::{Authority, Scratch, eventually, free_port, unique};

/// Erlang's schedulers spin while they wait, which takes the processor from the code under test.
const NO_BUSY_WAIT: &str = "+sbwt none +sbwtdcpu none +sbwtdio none";

/// What to start. The default is one node.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RabbitOptions {
    cluster: bool,
    tls: bool,
    client_certificates: bool,
    streams: bool,
    config: Vec<String>,
    plugins: Vec<String>,
}

pub(super) struct Deployment {
    pub(super) nodes: Vec<Server>,
    pub(super) tls_ports: Vec<u16>,
    pub(super) stream_ports: Vec<u16>,
    pub(super) stream_tls_ports: Vec<u16>,
    pub(super) data_folder: String,
    pub(super) authority: Option<Authority>,
    env: Vec<(&'static str, String)>,
    _port_mapper: Server,
    _folder: Scratch,
}

impl RabbitOptions {
    /// One node.
    pub fn new() -> Self {
        Self::default()
    }

    /// A cluster of three nodes, named `node0@localhost` to `node2@localhost`.
    pub fn three_nodes(self) -> Self {
        Self { cluster: true, ..self }
    }

    /// Adds a TLS listener beside the plain one.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Adds a TLS listener that requires a client certificate.
    pub fn client_certificates(self) -> Self {
        Self { tls: true, client_certificates: true, ..self }
    }

    /// Adds a listener for the stream protocol, and with [`Self::tls`] a second one for TLS.
    pub fn streams(self) -> Self {
        Self { streams: true, ..self }.plugin("rabbitmq_stream")
    }

    /// Adds a line to `rabbitmq.conf`, such as `max_message_size = 65536`.
    pub fn config(mut self, line: impl Into<String>) -> Self {
        self.config.push(line.into());
        self
    }

    /// Enables a plugin that ships with the broker.
    pub fn plugin(mut self, name: impl Into<String>) -> Self {
        self.plugins.push(name.into());
        self
    }

    /// Prepares the nodes, and starts only their port mapper.
    pub(super) async fn deploy(mut self) -> Deployment {
        let folder = Scratch::new("rabbitmq");
        let path = |name: &str| folder.path().join(name).display().to_string();
        let cookie = folder.write(".erlang.cookie", unique("cookie"));
        fs::set_permissions(cookie, fs::Permissions::from_mode(0o400)).expect("a cookie file");
        folder.write("plugins", format!("[{}].", self.plugins.join(",")));

        // Left to itself, Erlang starts this as a daemon that outlives everything.
        let mapper_port = free_port();
        let env = vec![
            ("HOME", path("")),
            ("ERL_EPMD_ADDRESS", "127.0.0.1".to_owned()),
            ("ERL_EPMD_PORT", mapper_port.to_string()),
            ("ERL_CRASH_DUMP_SECONDS", "0".to_owned()),
            ("RABBITMQ_CONF_ENV_FILE", path("absent.conf")),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", path("absent.config")),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", path("plugins")),
            ("RABBITMQ_MNESIA_BASE", path("data")),
            ("RABBITMQ_LOG_BASE", path("log")),
            ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", format!("{NO_BUSY_WAIT} -start_epmd false")),
            ("RABBITMQ_CTL_ERL_ARGS", format!("{NO_BUSY_WAIT} -start_epmd false")),
            // The start script then replaces itself with the broker, so that signals reach it.
            ("RUNNING_UNDER_SYSTEMD", "true".to_owned()),
        ];
        let launch = Launch { program: "epmd", args: Vec::new(), env: env.clone() };
        let port_mapper = Server::new(&RABBITMQ, mapper_port, launch);
        port_mapper.start().await;

        let size = if self.cluster { 3 } else { 1 };
        let authority = self.tls.then(Authority::generate);
        self.config
            .extend(authority.iter().flat_map(|ca| tls_config(ca, self.client_certificates)));

        let ports =
            |wanted: bool| Vec::from_iter((0..size).filter(|_| wanted).map(|_| free_port()));
        let [tls_ports, stream_ports, stream_tls_ports] =
            [self.tls, self.streams, self.streams && self.tls].map(ports);
        let node = |index: usize| {
            let port = free_port();
            let mut config = vec![
                format!("listeners.tcp.1 = 127.0.0.1:{port}"),
                "distribution.listener.interface = 127.0.0.1".to_owned(),
                "log.console = true".to_owned(),
                "log.file = false".to_owned(),
            ];
            config.extend(tls_ports.get(index).map(|p| format!("listeners.ssl.1 = 127.0.0.1:{p}")));
            if let Some(&port) = stream_ports.get(index) {
                config.extend(stream_config(port, stream_tls_ports.get(index).copied()));
            }
            // A node waits a minute for the peers that it is told of, so it hears only of earlier ones.
            for peer in (0..=index).filter(|_| index > 0) {
                let key = format!("cluster_formation.classic_config.nodes.{peer}");
                config.push(format!("{key} = node{peer}@localhost"));
            }
            config.extend(self.config.clone());
            let file = folder.write(&format!("node{index}.conf"), config.join("\n") + "\n");
            let mut env = env.clone();
            env.push(("RABBITMQ_NODENAME", format!("node{index}@localhost")));
            env.push(("RABBITMQ_CONFIG_FILE", file.display().to_string()));
            env.push(("RABBITMQ_DIST_PORT", free_port().to_string()));
            Server::new(&RABBITMQ, port, Launch { program: "rabbitmq-server", args: vec![], env })
        };
        let nodes = (0..size).map(node).collect();
        let data_folder = path("data");
        Deployment {
            nodes,
            tls_ports,
            stream_ports,
            stream_tls_ports,
            data_folder,
            authority,
            env,
            _port_mapper: port_mapper,
            _folder: folder,
        }
    }
}

impl Deployment {
    pub(super) async fn ctl(&self, args: &[&str]) -> String {
        let all = ["--node", "node0@localhost", "--quiet"].iter().chain(args);
        let all = all.map(ToString::to_string).collect();
        let launch = Launch { program: "rabbitmqctl", args: all, env: self.env.clone() };
        let running = RABBITMQ.launch(&launch).await;
        let succeeded = eventually("rabbitmqctl to end", async || running.ended().await).await;
        let output = running.output().await;
        assert!(succeeded, "rabbitmqctl {args:?} failed: {output}");
        output
    }
}

/// A node would otherwise send its clients to the machine's name, where it does not listen.
fn stream_config(port: u16, tls_port: Option<u16>) -> Vec<String> {
    let mut config = vec![
        format!("stream.listeners.tcp.1 = 127.0.0.1:{port}"),
        "stream.advertised_host = 127.0.0.1".to_owned(),
    ];
    config.extend(tls_port.map(|port| format!("stream.listeners.ssl.1 = 127.0.0.1:{port}")));
    config
}

fn tls_config(authority: &Authority, client_certificates: bool) -> [String; 5] {
    let server = authority.issue("server");
    [
        format!("ssl_options.cacertfile = {}", authority.ca_file().display()),
        format!("ssl_options.certfile = {}", server.cert_file.display()),
        format!("ssl_options.keyfile = {}", server.key_file.display()),
        "ssl_options.verify = verify_peer".to_owned(),
        format!("ssl_options.fail_if_no_peer_cert = {client_certificates}"),
    ]
}
