//! Opens a connection and logs in.

use std::collections::HashMap;
use std::time::Duration;

use dispatcher_amqp_link::StreamNode;
use dispatcher_core::Fault;
use rabbitmq_stream_protocol::ResponseCode;
use rabbitmq_stream_protocol::commands::close::CloseRequest;
use rabbitmq_stream_protocol::commands::open::OpenCommand;
use rabbitmq_stream_protocol::commands::peer_properties::PeerPropertiesCommand;
use rabbitmq_stream_protocol::commands::sasl_authenticate::SaslAuthenticateCommand;
use rabbitmq_stream_protocol::commands::sasl_handshake::SaslHandshakeCommand;
use rabbitmq_stream_protocol::commands::tune::TunesCommand;

use crate::connection::Connection;
use crate::fault::{self, require_ok};
use crate::frame::key;

/// The limit where the broker sets none.
const MAX_FRAME_BYTES: u32 = 64 << 20;
const CLOSE_TIME: Duration = Duration::from_millis(250);

/// The host and port that a node advertises.
pub(crate) type Address = (String, u16);

/// A connection that has logged in.
pub(crate) struct Login {
    pub(crate) connection: Connection,
    /// Which node answered, whatever address was dialled.
    pub(crate) address: Address,
    /// The product and its version.
    pub(crate) server: String,
    pub(crate) frame_max: usize,
}

impl Login {
    /// The broker's management pages show `name`.
    pub(crate) async fn open(node: &StreamNode, name: &str) -> Result<Self, Fault> {
        let login = async { Self::log_in(Connection::open(node).await?, name).await };
        login.await.map_err(|fault| fault.with_context(format_args!("cannot connect to {node}")))
    }

    /// Tries the nodes in turn.
    pub(crate) async fn open_any(nodes: &[StreamNode], name: &str) -> Result<Self, Fault> {
        let mut failures = Vec::new();
        for node in nodes {
            match Self::open(node, name).await {
                Ok(login) => {
                    node.prefer();
                    return Ok(login);
                }
                Err(fault) => failures.push(fault),
            }
        }
        Err(fault::join(failures))
    }

    /// Spares the broker's log a warning about an abrupt end.
    pub(crate) async fn close(mut self) {
        let request = |id| CloseRequest::new(id, ResponseCode::Ok, "OK".to_owned());
        let _ = tokio::time::timeout(CLOSE_TIME, self.connection.request(request)).await;
    }

    async fn log_in(mut connection: Connection, name: &str) -> Result<Self, Fault> {
        let node = connection.node.clone();
        let ours = [("product", "dispatcher"), ("connection_name", name)];
        let ours = HashMap::from(ours.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let answer = connection.request(|id| PeerPropertiesCommand::new(id, ours)).await;
        let mut answer = answer.map_err(fault::not_a_stream_port)?;
        require_ok(answer.u16()?, "exchange properties")?;
        let mut theirs = answer.properties()?;
        let server = ["product", "version"].map(|key| theirs.remove(key).unwrap_or_default());

        connection.request(SaslHandshakeCommand::new).await?;
        let (mechanism, secret) = node.credentials();
        let request = |id| SaslAuthenticateCommand::new(id, mechanism.into(), secret.into());
        require_ok(connection.request(request).await?.u16()?, "log in")?;

        let frame_max = match connection.wait_for(|frame| frame.key == key::TUNE).await?.u32()? {
            0 => MAX_FRAME_BYTES,
            bytes => bytes.min(MAX_FRAME_BYTES),
        };
        connection.queue(TunesCommand::new(frame_max, node.heartbeat().into()))?;
        let mut answer = connection.request(|id| OpenCommand::new(id, node.vhost().into())).await?;
        require_ok(answer.u16()?, "log in")?;
        connection.start_heartbeats(node.heartbeat());

        let mut advertised = answer.properties()?;
        let host = advertised.remove("advertised_host").unwrap_or_default();
        let port = advertised.get("advertised_port").and_then(|port| port.parse().ok());
        let address = (host, port.ok_or_else(fault::malformed)?);
        Ok(Self { connection, address, server: server.join(" "), frame_max: frame_max as usize })
    }
}
