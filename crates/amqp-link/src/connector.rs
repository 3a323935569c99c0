//! Where the brokers are, and how to log in to one.

use std::{
    collections::BTreeSet,
    fmt,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use amqprs::{
    connection::{Connection, OpenConnectionArguments},
    security::SecurityCredentials,
};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    Error, ErrorKind, Link, Tls,
    connect_failure::{explain, io_failure, no_answer, unreachable},
    connection_limit::{ConnectionLimit, Slot},
    endpoint::Endpoint,
    file::Readers,
    options::LEAST_HEARTBEAT,
    protocol::Protocol,
    relay::{self, Stream},
    uris::{no_uri, parse_all, read_uri_file, warn_of_ignored_options},
};

/// How to reach a broker or a cluster. Making one opens no connection.
///
/// `Display` and `Debug` list the URIs without their passwords.
#[derive(Clone)]
pub struct Connector {
    /// The one that last answered comes first, for every clone.
    endpoints: Arc<Mutex<Vec<Endpoint>>>,
    protocol: Protocol,
    uri_file: Option<PathBuf>,
    tls: Option<Tls>,
    heartbeat: Option<Duration>,
    timeout: Duration,
    repairs: bool,
    readers: Readers,
    limit: Option<ConnectionLimit>,
}

impl Connector {
    /// One broker: `amqp://user:password@host:port/vhost`, or `amqps://` for TLS.
    ///
    /// No user means `guest`, and no vhost means `/`. The query takes these options of RabbitMQ's
    /// own client: `heartbeat`, `connection_timeout`, `channel_max`, `auth_mechanism`, `cacertfile`,
    /// `certfile`, `keyfile` and `server_name_indication`. Others are ignored with a warning.
    pub fn from_uri(uri: &str) -> Result<Self, Error> {
        Self::from_uris([uri])
    }

    /// The nodes of a cluster, tried in turn, starting with the one that last answered.
    pub fn from_uris(uris: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::of_uris(uris, Protocol::Amqp)
    }

    /// Nodes for the stream protocol only: `rabbitmq-stream://user:password@host:port/vhost`, or
    /// `rabbitmq-stream+tls://`. The rest is as in [`from_uri`](Self::from_uri).
    pub fn from_stream_uris(
        uris: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        Self::of_uris(uris, Protocol::Stream)
    }

    /// A file with one URI a line. It is read now and before each connection, so a password can
    /// change without a restart.
    pub fn from_uri_file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::of_uri_file(path.into(), Protocol::Amqp)
    }

    /// Like [`from_uri_file`](Self::from_uri_file), for the URIs of the stream protocol.
    pub fn from_stream_uri_file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::of_uri_file(path.into(), Protocol::Stream)
    }

    /// Sets the heartbeat interval. The connection counts as lost once the broker has been silent
    /// for two intervals. The default is the URI's `heartbeat`, or else 10 s; the minimum is 2 s.
    #[must_use]
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = Some(interval);
        self
    }

    /// How long one address may take to log in, and the broker to answer a request. The default is
    /// 15 s. Keep it over 3 s, which RabbitMQ takes to turn down a password. A URI's
    /// `connection_timeout` takes its place for logging in.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    /// Limits the connections of this connector and its later clones. A connection counts until its
    /// socket is closed. At the limit, [`open`](Self::open) waits as long as for a request.
    #[must_use]
    pub fn max_connections(mut self, most: u16) -> Self {
        self.limit = Some(ConnectionLimit::new(most));
        self
    }

    /// Uses a private CA or a client certificate. It fails if a file is unusable, or if a URI is
    /// not `amqps://`. These files take the place of any that a URI names.
    pub fn tls(mut self, tls: Tls) -> Result<Self, Error> {
        self.tls = Some(tls);
        let endpoints = self.endpoints().clone();
        for endpoint in &endpoints {
            self.arguments(endpoint, "")?;
        }
        self.warn_of_overridden_options(&endpoints);
        Ok(self)
    }

    /// Opens a connection with one channel. The broker's management pages show `name`.
    pub async fn open(&self, name: &str) -> Result<Link, Error> {
        if self.protocol != Protocol::Amqp {
            return Err(Error::config(format!("{self} is not for AMQP"))
                .with_fix("give a URI that starts with amqp:// or amqps://"));
        }
        let slot = match &self.limit {
            Some(limit) => limit.reserve(self.timeout).await?,
            None => None,
        };
        let endpoints = self.current_endpoints().await;
        let mut failure: Option<Error> = None;
        for endpoint in endpoints {
            let open = async {
                self.open_any(self.addresses(&endpoint).await?, &endpoint, name, &slot).await
            };
            match open.await {
                Ok(link) => {
                    self.prefer(&endpoint);
                    return Ok(link);
                }
                Err(error) => {
                    let error = error.during(format_args!("connect to {endpoint}"));
                    failure = Some(match failure {
                        Some(earlier) => earlier.and(error),
                        None => error,
                    });
                }
            }
        }
        Err(failure.unwrap_or_else(no_uri))
    }

    /// Opens a connection that survives a message whose routing key or properties are not UTF-8.
    /// Such a message arrives repaired, with the header [`crate::ORIGINAL_PROPERTIES`]. Each frame
    /// is copied once more than with [`Self::open`].
    pub async fn open_repairing(&self, name: &str) -> Result<Link, Error> {
        Self { repairs: true, ..self.clone() }.open(name).await
    }

    /// Each URI's `host:port` and virtual host, beginning with the one that last answered.
    pub fn locations(&self) -> Vec<(String, String)> {
        let locate = |to: &Endpoint| (format!("{}:{}", to.host, to.port), to.vhost.clone());
        self.endpoints().iter().map(locate).collect()
    }

    /// Fails if a URI names a TLS file that is unusable.
    #[cfg(feature = "config")]
    pub(crate) fn check_files_of_uris(&self) -> Result<(), Error> {
        let endpoints = self.endpoints().clone();
        let mut with_files = endpoints.iter().filter(|to| to.options.tls != Tls::new());
        with_files.try_for_each(|endpoint| self.arguments(endpoint, "").map(drop))
    }

    pub(crate) fn of_uris(
        uris: impl IntoIterator<Item = impl AsRef<str>>,
        protocol: Protocol,
    ) -> Result<Self, Error> {
        Ok(Self::new(parse_all(uris, protocol)?, protocol))
    }

    pub(crate) fn of_uri_file(path: PathBuf, protocol: Protocol) -> Result<Self, Error> {
        let endpoints = read_uri_file(&path, protocol)?;
        Ok(Self { uri_file: Some(path), ..Self::new(endpoints, protocol) })
    }

    /// Makes the next connection begin with this node.
    pub(crate) fn prefer(&self, endpoint: &Endpoint) {
        let mut endpoints = self.endpoints();
        let index = endpoints.iter().position(|known| known == endpoint);
        endpoints.rotate_left(index.unwrap_or(0));
    }

    /// In seconds.
    pub(crate) fn heartbeat_for(&self, endpoint: &Endpoint) -> u16 {
        let heartbeat = self.heartbeat.or(endpoint.options.heartbeat);
        // Zero, which other clients take for "none", leaves the interval to the broker.
        match heartbeat.map_or(10, |every| every.as_secs()) {
            0 => 60,
            seconds => u16::try_from(seconds.max(LEAST_HEARTBEAT)).unwrap_or(u16::MAX),
        }
    }

    pub(crate) async fn addresses(&self, endpoint: &Endpoint) -> Result<Vec<SocketAddr>, Error> {
        let lookup = tokio::net::lookup_host((&*endpoint.host, endpoint.port));
        let addresses = timeout(self.timeout, lookup)
            .await
            .map_err(|_| unreachable("looking up the host name timed out"))?;
        Ok(addresses.map_err(io_failure)?.collect())
    }

    /// A socket that amqprs does not own, with TLS if the endpoint asks for it.
    pub(crate) async fn socket(
        &self,
        address: SocketAddr,
        endpoint: &Endpoint,
    ) -> Result<Box<dyn Stream>, Error> {
        self.refuse_plaintext(endpoint)?;
        let connect = async {
            let socket = TcpStream::connect(address).await.map_err(io_failure)?;
            socket.set_nodelay(true).map_err(io_failure)?;
            let (tls, name) = (self.tls_for(endpoint), endpoint.server_name().to_owned());
            match endpoint.secure {
                true => tls.connect(name, socket, &self.readers, self.timeout).await,
                false => Ok(Box::new(socket) as _),
            }
        };
        let limit = self.login_time(endpoint);
        timeout(limit, connect).await.map_err(|_| no_answer(limit))?
    }

    fn new(endpoints: Vec<Endpoint>, protocol: Protocol) -> Self {
        warn_of_ignored_options(&endpoints);
        Self {
            endpoints: Arc::new(Mutex::new(endpoints)),
            protocol,
            uri_file: None,
            tls: None,
            heartbeat: None,
            timeout: Duration::from_secs(15),
            repairs: false,
            readers: Readers::new(),
            limit: None,
        }
    }

    fn endpoints(&self) -> MutexGuard<'_, Vec<Endpoint>> {
        self.endpoints.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn current_endpoints(&self) -> Vec<Endpoint> {
        if let Some(path) = self.uri_file.clone() {
            let protocol = self.protocol;
            match self.readers.run(self.timeout, move || read_uri_file(&path, protocol)).await {
                Ok(fresh) => self.update_endpoints(fresh),
                // The file may be in the middle of being replaced.
                Err(error) => {
                    tracing::warn!(
                        %error,
                        "cannot reload the URI file; using the RabbitMQ URI that was last read"
                    )
                }
            }
        }
        self.endpoints().clone()
    }

    fn update_endpoints(&self, fresh: Vec<Endpoint>) {
        let mut known = self.endpoints();
        if fresh.len() != known.len() || fresh.iter().any(|new| !known.contains(new)) {
            warn_of_ignored_options(&fresh);
            self.warn_of_overridden_options(&fresh);
            *known = fresh;
        }
    }

    fn warn_of_overridden_options(&self, endpoints: &[Endpoint]) {
        let Some(tls) = &self.tls else { return };
        let options = endpoints.iter().flat_map(|to| tls.overridden_options(&to.options.tls));
        for option in options.collect::<BTreeSet<_>>() {
            tracing::warn!(
                "ignoring {option} of the RabbitMQ URI: the TLS settings name another file"
            );
        }
    }

    fn tls_for(&self, endpoint: &Endpoint) -> Tls {
        self.tls.clone().unwrap_or_default().or(&endpoint.options.tls)
    }

    pub(crate) fn login_time(&self, endpoint: &Endpoint) -> Duration {
        endpoint.options.connection_timeout.unwrap_or(self.timeout)
    }

    /// For TLS it reads files, and so blocks.
    fn arguments(&self, endpoint: &Endpoint, name: &str) -> Result<OpenConnectionArguments, Error> {
        let Endpoint { host, port, user, password, options, .. } = endpoint;
        let mut arguments = OpenConnectionArguments::new(host, *port, user, password);
        arguments
            .virtual_host(&endpoint.vhost)
            .connection_name(name)
            .heartbeat(self.heartbeat_for(endpoint));
        if options.external {
            arguments.credentials(SecurityCredentials::new_external());
        }
        if endpoint.secure && !self.repairs {
            self.tls_for(endpoint).apply(endpoint.server_name(), &mut arguments)?;
        }
        self.refuse_plaintext(endpoint)?;
        Ok(arguments)
    }

    fn refuse_plaintext(&self, endpoint: &Endpoint) -> Result<(), Error> {
        if endpoint.secure || self.tls.is_none() {
            return Ok(());
        }
        Err(Error::config(format!("TLS is configured, but {endpoint} is plaintext"))
            .with_fix(&format!("start the URI with {}://", endpoint.protocol.scheme(true))))
    }

    /// Tries every address of the host, each with its own time limit.
    async fn open_any(
        &self,
        addresses: Vec<SocketAddr>,
        endpoint: &Endpoint,
        name: &str,
        slot: &Slot,
    ) -> Result<Link, Error> {
        let mut arguments = if endpoint.secure {
            let (this, endpoint, name) = (self.clone(), endpoint.clone(), name.to_owned());
            self.readers.run(self.timeout, move || this.arguments(&endpoint, &name)).await?
        } else {
            self.arguments(endpoint, name)?
        };
        let mut failure = unreachable("the host name has no address");
        for address in addresses {
            arguments.host(&match address {
                SocketAddr::V4(address) => address.ip().to_string(),
                SocketAddr::V6(address) => format!("[{}]", address.ip()),
            });
            let mut arguments = arguments.clone();
            let attempt = async {
                if self.repairs {
                    let secret = uuid::Uuid::new_v4().simple().to_string();
                    arguments.connection_name(&format!("{name} {secret}"));
                    let broker = self.socket(address, endpoint).await?;
                    let relay =
                        relay::start(broker, secret, self.timeout).await.map_err(io_failure)?;
                    arguments.host(&relay.ip().to_string()).port(relay.port());
                }
                self.log_in(arguments, endpoint, slot.clone()).await
            };
            match attempt.await {
                Ok(link) => return Ok(link),
                Err(error) if failure.kind() == ErrorKind::Unreachable => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    async fn log_in(
        &self,
        arguments: OpenConnectionArguments,
        endpoint: &Endpoint,
        slot: Slot,
    ) -> Result<Link, Error> {
        let (limit, request_time) = (self.login_time(endpoint), self.timeout);
        let endpoint = endpoint.clone();
        let handshake = async move {
            let connection =
                Connection::open(&arguments).await.map_err(|cause| explain(&cause, &endpoint))?;
            Link::start(connection, &endpoint, request_time, slot).await
        };
        // In a task of its own, because amqprs panics when some of these steps are cancelled.
        match tokio::spawn(timeout(limit, handshake)).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(no_answer(limit)),
            Err(_) => Err(unreachable("the handshake was not completed")),
        }
    }
}

impl fmt::Display for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uris: Vec<_> = self.endpoints().iter().map(Endpoint::to_string).collect();
        f.write_str(&uris.join(", "))
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connector({self})")
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use dispatcher_testkit::Rabbit;

    use super::*;

    #[tokio::test]
    async fn a_host_that_resolves_to_ipv6_first_reaches_an_ipv4_broker() {
        let rabbit = Rabbit::shared().await;
        let proxy = rabbit.proxy();
        let connector = Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap();
        let endpoint = connector.endpoints()[0].clone();
        let v6 = SocketAddr::from((Ipv6Addr::LOCALHOST, proxy.port()));
        let v4 = SocketAddr::from((Ipv4Addr::LOCALHOST, proxy.port()));

        let alone = connector.open_any(vec![v6], &endpoint, "test", &None).await;
        assert_eq!(alone.unwrap_err().kind(), ErrorKind::Unreachable);
        connector.open_any(vec![v6, v4], &endpoint, "test", &None).await.unwrap().close().await;
        assert_eq!(proxy.counts().accepted, 1);
    }
}
