//! A connection for requests that the broker may refuse.

use dispatcher_amqp_link::Link;

use crate::{Connector, Error};

/// A refusal ends a connection, so this one is opened again when it is next needed.
pub(crate) struct AdminLink {
    connector: Connector,
    name: String,
    link: Option<Link>,
}

impl AdminLink {
    pub(crate) fn new(connector: Connector, name: String) -> Self {
        Self { connector, name, link: None }
    }

    pub(crate) async fn get(&mut self) -> Result<&Link, Error> {
        let link = match self.link.take() {
            Some(link) if link.liveness().failure().is_none() => link,
            _ => self.connector.open(&self.name).await?,
        };
        Ok(self.link.insert(link))
    }

    pub(crate) async fn close(&mut self) {
        if let Some(link) = self.link.take() {
            link.close().await;
        }
    }
}
