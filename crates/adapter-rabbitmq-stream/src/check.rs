//! What `check` finds out about the broker and a feed's stream. It changes nothing.

use dispatcher_core::{Fault, Producer};

use crate::login::Login;
use crate::session::Session;
use crate::{StreamPublisher, leaders};

impl StreamPublisher {
    /// Logs in, and names the broker.
    pub(crate) async fn describe_server(self) -> Result<String, Fault> {
        let nodes = self.connector.stream_nodes().await;
        let login = Login::open_any(&nodes, &self.connection_name).await?;
        let description = format!("{} at {}", login.server, login.connection.node);
        login.close().await;
        Ok(description)
    }

    /// Does all that a feed does before its first message, unless the stream is missing.
    pub(crate) async fn describe_destination(self) -> Result<String, Fault> {
        let (nodes, destination) = (self.connector.stream_nodes().await, &self.destination);
        let mut first = Login::open_any(&nodes, &self.connection_name).await?;
        let Some(partitions) = destination.find(&mut first.connection).await? else {
            first.close().await;
            return Ok(format!(
                "{destination} will be declared; not tested: the user's permissions"
            ));
        };
        let leaders = leaders::connect(first, &nodes, &partitions, &self.connection_name).await?;
        let producer = self.deduplicates.then(|| Producer::new("dispatcher-check", Vec::new()));
        Session::start(leaders, partitions, producer.as_ref()).await?.0.close().await;
        Ok(format!("{destination} exists; the user may publish to it"))
    }
}
