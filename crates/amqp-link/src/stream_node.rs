//! A node's address and login for RabbitMQ's stream protocol, and a socket to it.

use std::{fmt, time::Duration};

use crate::{
    Connector, Error, ErrorKind, connect_failure::unreachable, endpoint::Endpoint,
    protocol::Protocol, relay::Stream, tls,
};

/// One address of a [`Connector`]. `Display` gives its URI without the password.
#[derive(Clone)]
pub struct StreamNode {
    connector: Connector,
    /// As the connector has it.
    configured: Endpoint,
    endpoint: Endpoint,
}

impl Connector {
    /// The nodes to try, after reading any URI file again. An AMQP URI stands for its host and its
    /// login at the standard stream port.
    pub async fn stream_nodes(&self) -> Vec<StreamNode> {
        let node = |configured: Endpoint| {
            let mut endpoint = configured.clone();
            if std::mem::replace(&mut endpoint.protocol, Protocol::Stream) == Protocol::Amqp {
                endpoint.port = Protocol::Stream.standard_port(endpoint.secure);
            }
            StreamNode { connector: self.clone(), configured, endpoint }
        };
        self.current_endpoints().await.into_iter().map(node).collect()
    }
}

impl StreamNode {
    /// The same login at another address, such as one that the broker advertises.
    #[must_use]
    pub fn at(&self, host: &str, port: u16) -> Self {
        let endpoint = Endpoint { host: host.to_owned(), port, ..self.endpoint.clone() };
        Self { endpoint, ..self.clone() }
    }

    /// Connects to the first of the host's addresses that answers, with TLS if the URI asks for it.
    pub async fn connect(&self) -> Result<Box<dyn Stream>, Error> {
        let mut failure = unreachable("the host name has no address");
        for address in self.connector.addresses(&self.endpoint).await? {
            match self.connector.socket(address, &self.endpoint).await {
                Ok(socket) => return Ok(socket),
                Err(error) if failure.kind() == ErrorKind::Unreachable => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Explains an error of the socket that is about TLS. Under TLS 1.3, the broker refuses a
    /// client certificate only after the handshake.
    pub fn tls_failure(&self, cause: &str) -> Option<Error> {
        tls::failure(cause).filter(|_| self.endpoint.secure)
    }

    /// Makes the connector's next connection begin with this node.
    pub fn prefer(&self) {
        self.connector.prefer(&self.configured);
    }

    /// The SASL mechanism and its response, which holds the password.
    pub fn credentials(&self) -> (&'static str, String) {
        let Endpoint { user, password, options, .. } = &self.endpoint;
        match options.external {
            true => ("EXTERNAL", String::new()),
            false => ("PLAIN", format!("\0{user}\0{password}")),
        }
    }

    /// The virtual host.
    pub fn vhost(&self) -> &str {
        &self.endpoint.vhost
    }

    /// The heartbeat interval, in seconds.
    pub fn heartbeat(&self) -> u16 {
        self.connector.heartbeat_for(&self.endpoint)
    }

    /// How long the broker may take to answer a request.
    pub fn timeout(&self) -> Duration {
        self.connector.login_time(&self.endpoint)
    }
}

impl fmt::Display for StreamNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoint.fmt(f)
    }
}

impl fmt::Debug for StreamNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StreamNode({self})")
    }
}
