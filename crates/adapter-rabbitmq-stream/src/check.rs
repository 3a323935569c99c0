//! What `check` finds out about the broker and a feed's stream. It changes nothing.

use dispatcher_config::{Finding, Verdict};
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
    pub(crate) async fn inspect(self) -> Result<Inspection, Fault> {
        let (nodes, destination) = (self.connector.stream_nodes().await, &self.destination);
        let mut first = Login::open_any(&nodes, &self.connection_name).await?;
        let Some(partitions) = destination.find(&mut first.connection).await? else {
            destination.check_length(first.connection.node.vhost())?;
            first.close().await;
            let detail = format!(
                "{destination} will be declared; not tested: the user's permissions, and whether \
                 the name is free"
            );
            return Ok(Inspection { detail, has_replicas: None });
        };
        let has_replicas = Some(partitions.iter().all(|partition| partition.has_replicas));
        let leaders = leaders::connect(first, &nodes, &partitions, &self.connection_name).await?;
        let producer = self.deduplicates.then(|| Producer::new("dispatcher-check", Vec::new()));
        Session::start(leaders, partitions, producer.as_ref()).await?.0.close().await;
        let detail = format!("{destination} exists; the user may publish to it");
        Ok(Inspection { detail, has_replicas })
    }
}

pub(crate) struct Inspection {
    detail: String,
    /// `None` for a stream that is missing.
    has_replicas: Option<bool>,
}

impl Inspection {
    /// `deletes` says that the feed deletes each document once its message is confirmed.
    pub(crate) fn into_finding(self, deletes: bool) -> Finding {
        let replicas = match self.has_replicas {
            Some(false) if deletes => "it has no replica",
            None if deletes => "on a single node it will have no replica",
            _ => return Finding::new(Verdict::Ok, "stream", self.detail),
        };
        let risk = format!(
            "{replicas}, and a stream confirms a message before that is on disk, so a power \
             failure would lose messages whose documents are already deleted"
        );
        Finding::new(Verdict::Warn, "stream", format!("{}; {risk}", self.detail)).with_fix(
            "give the stream replicas on other machines, or set after_delivery = \"keep\" and \
             remove old documents later",
        )
    }
}
