//! One connection with one channel.

use std::{fmt::Display, sync::Arc, time::Duration};

use amqprs::{
    channel::{Channel, ExchangeDeclareArguments},
    connection::Connection,
    error::Error as DriverError,
};
use tokio::{runtime::Handle, task::JoinHandle, time::timeout};

use crate::{
    Error, ErrorKind, Liveness,
    connection_limit::Slot,
    endpoint::Endpoint,
    listener::{ChannelListener, ConnectionListener, LinkState, lost},
    short,
};

/// A connection with one channel. After any error it is finished, because in amqprs a closed
/// channel or an abandoned call breaks its whole connection.
pub struct Link {
    channel: InRuntime<Channel>,
    connection: InRuntime<Connection>,
    pub(crate) state: Arc<LinkState>,
    pub(crate) limit: Duration,
    pub(crate) secure: bool,
    peer: String,
    user: Option<String>,
}

impl Link {
    pub(crate) async fn start(
        connection: Connection,
        endpoint: &Endpoint,
        limit: Duration,
        slot: Slot,
    ) -> Result<Self, Error> {
        let state = Arc::new(LinkState::default());
        connection
            .register_callback(ConnectionListener { state: state.clone(), _slot: slot })
            .await
            .map_err(|_| lost())?;
        let channel = connection.open_channel(None).await.map_err(|_| lost())?;
        channel.register_callback(ChannelListener(state.clone())).await.map_err(|_| lost())?;
        let (channel, connection) = (InRuntime::new(channel), InRuntime::new(connection));
        let (secure, peer) = (endpoint.secure, endpoint.to_string());
        let user = (!endpoint.options.external).then(|| endpoint.user.clone());
        Ok(Self { channel, connection, state, limit, secure, peer, user })
    }

    /// The user name that it logged in with, unless it logged in with a certificate.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The URI that answered, without its password.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// The broker's product and version.
    pub fn server(&self) -> String {
        let server = self.connection.server_properties();
        format!("{} {}", server.product(), server.version())
    }

    /// The largest frame, which bounds a message's properties and headers.
    pub fn frame_max(&self) -> usize {
        match self.connection.frame_max() {
            0 => usize::MAX,
            bytes => bytes as usize,
        }
    }

    /// The heartbeat interval that both sides agreed on.
    pub fn heartbeat(&self) -> Duration {
        Duration::from_secs(self.connection.heartbeat().into())
    }

    /// How long a request may take.
    pub fn time_limit(&self) -> Duration {
        self.limit
    }

    /// Whether the broker may still hold its end, as it does after a timeout.
    pub fn is_open(&self) -> bool {
        self.channel.is_open()
    }

    /// The broker's `max_message_size`, if it closed the channel over a larger body and the limit
    /// holds for the newer link `next`. The limit changes with a restart, which this connection
    /// would not have survived, and another node may have another.
    pub fn size_limit_for(&self, next: &Self) -> Option<usize> {
        let limit = self.liveness().failure()?.size_limit()?;
        (self.connection.is_open() && self.peer == next.peer).then_some(limit)
    }

    /// Tells when and why the link ends.
    pub fn liveness(&self) -> &Liveness {
        &self.state.liveness
    }

    /// For frames that get no answer, such as acks. Requests go through [`Link::call`].
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Makes a request, one at a time, within the time limit. An error reads "cannot {action}: …"
    /// with the broker's reason. Check names with [`short`] first.
    pub async fn call<T, F>(
        &self,
        action: impl Display,
        request: impl FnOnce(Channel) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, DriverError>> + Send + 'static,
    {
        if let Some(failure) = self.state.liveness.failure() {
            return Err(failure.clone().during(action));
        }
        // In a task of its own, because amqprs panics when a request is cancelled.
        let request = tokio::spawn(request(self.channel.clone()));
        let answer = timeout(self.limit, async {
            match request.await {
                Ok(Ok(answer)) => Ok(answer),
                _ => Err(self.state.liveness.ended().await),
            }
        });
        answer.await.unwrap_or_else(|_| Err(self.time_out())).map_err(|error| error.during(action))
    }

    /// Succeeds if the exchange exists, whatever its type. A missing one is `Refused(404)`.
    pub async fn find_exchange(&self, name: &str) -> Result<(), Error> {
        let mut arguments = ExchangeDeclareArguments::new(short("exchange name", name)?, "direct");
        arguments.passive = true;
        self.call(format!("find the exchange {name:?}"), async move |channel| {
            channel.exchange_declare(arguments).await
        })
        .await
    }

    /// Declares an exchange.
    pub async fn declare_exchange(&self, arguments: ExchangeDeclareArguments) -> Result<(), Error> {
        short("exchange type", &arguments.exchange_type)?;
        let name = short("exchange name", &arguments.exchange)?;
        self.call(format!("declare the exchange {name:?}"), async move |channel| {
            channel.exchange_declare(arguments).await
        })
        .await
    }

    /// Waits, for two seconds at most, until the broker has taken all that was sent.
    pub async fn close(&self) {
        let _ = timeout(Duration::from_secs(2), self.start_closing()).await;
        self.state.liveness.end(lost());
    }

    /// Marks the link as ended, for a reason of its user's. It still has to be closed.
    pub fn end(&self, reason: String) {
        self.state.liveness.end(Error::new(ErrorKind::Lost, reason));
    }

    /// The task ends when the broker has answered, or the connection is lost.
    pub(crate) fn start_closing(&self) -> JoinHandle<()> {
        let (channel, connection) = (self.channel.clone(), self.connection.clone());
        tokio::spawn(async move {
            let _ = channel.close().await;
            let _ = connection.close().await;
        })
    }

    pub(crate) fn time_out(&self) -> Error {
        let message = format!("the broker did not answer in {:?}", self.limit);
        let error = Error::blocked(message);
        self.state.liveness.end(error.clone());
        error
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.liveness.end(lost());
    }
}

/// Drops a value inside its runtime. amqprs spawns a task when a handle is dropped, which would
/// panic anywhere else.
struct InRuntime<T>(Option<T>, Handle);

impl<T> InRuntime<T> {
    fn new(value: T) -> Self {
        Self(Some(value), Handle::current())
    }
}

impl<T> std::ops::Deref for InRuntime<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap_or_else(|| unreachable!("only `drop` takes the value"))
    }
}

impl<T> Drop for InRuntime<T> {
    fn drop(&mut self) {
        let _context = self.1.enter();
        self.0 = None;
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Link({})", self.peer)
    }
}
