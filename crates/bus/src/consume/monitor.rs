//! Restores a subscription's exchanges and bindings, whose loss the broker does not announce.

use std::time::Duration;

use dispatcher_amqp_link::Link;

use crate::{
    Binder, Error, ErrorKind, Topology,
    binder::Inflow,
    route::{AdminLink, Bind},
};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// AMQP cannot look a binding up, so each is made again, which changes nothing if it is there.
pub(super) struct Monitor {
    pub(super) link: AdminLink,
    binder: Binder,
    topology: Topology,
    /// The bindings of a private queue, which only the consuming connection can make.
    private: Vec<Bind>,
}

impl Monitor {
    pub(super) fn new(
        link: AdminLink,
        binder: Binder,
        topology: Topology,
        private: Vec<Bind>,
    ) -> Self {
        Self { link, binder, topology, private }
    }

    pub(super) async fn bind_private(&self, consuming: &Link) -> Result<(), Error> {
        for bind in &self.private {
            bind.add(consuming).await?;
        }
        Ok(())
    }

    /// Restores what is missing. An error is a loss that it found, whether or not it is mended.
    pub(super) async fn restore(&mut self) -> Result<(), Error> {
        let _no_unbind = self.binder.changes().read().await;
        // A copy that finds a retry or held queue missing declares it, so those are left out.
        let own =
            self.topology.shared().binds.into_iter().filter(|it| self.topology.is_entrance(it));
        let own = own.map(|bind| Inflow { source: Topology::new(), bind });
        let mut outcome = Ok(());
        for inflow in own.chain(self.binder.inflows(&self.topology)) {
            match inflow.bind.add(self.link.get().await?).await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Refused => {
                    outcome = Box::pin(declare(&mut self.link, &self.topology, &inflow))
                        .await
                        .and(Err(error));
                }
                Err(error) => return Err(error),
            }
        }
        outcome
    }
}

async fn declare(link: &mut AdminLink, topology: &Topology, inflow: &Inflow) -> Result<(), Error> {
    topology.shared().declare(link).await?;
    inflow.declare(link).await
}
