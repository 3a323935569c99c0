//! Declares a subscription's exchanges and bindings, and restores them after a loss, which the
//! broker does not announce.

use std::{collections::HashMap, time::Duration};

use dispatcher_amqp_link::Link;

use crate::{
    Binder, Binding, Error, ErrorKind, Route, Topology,
    binder::InboundBinding,
    route::{AdminLink, Bind, DeletionDetector, Target},
};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Monitor {
    pub(super) link: AdminLink,
    binder: Binder,
    pub(super) topology: Topology,
    /// The bindings of a private queue, which only the consuming connection can make.
    private: Vec<InboundBinding>,
    /// By source exchange. `None` if the user may not bind a detector to it.
    detectors: HashMap<String, Option<DeletionDetector>>,
}

impl Monitor {
    /// Declares all that any connection may declare.
    pub(super) async fn declare(
        binder: &Binder,
        topology: Topology,
        binds: &mut Vec<(Route, Binding)>,
    ) -> Result<Self, Error> {
        let mut link = binder.admin_link();
        topology.shared().declare(&mut link).await?;
        for inbound in binder.inbound_bindings(&topology) {
            inbound.declare(&mut link).await?;
        }
        let mut private = own_bindings(&topology, |bind| topology.leads_to_private_queue(bind));
        let mut own = Vec::new();
        for (from, binding) in &*binds {
            let queue = Target::Queue(topology.consumed_queue()?.to_owned());
            let inbound = InboundBinding::new(from, queue, binding.clone())?;
            if topology.is_private() {
                inbound.source.declare(&mut link).await?;
                private.push(inbound);
            } else {
                inbound.declare(&mut link).await?;
                own.push(inbound);
            }
        }
        // The binder keeps them from now on, so that a publisher can restore one and `unbind` is
        // for good. Those of a private queue are made anew with each queue.
        if !topology.is_private() {
            own.into_iter().for_each(|inbound| binder.remember(inbound));
            binds.clear();
        }
        let binder = binder.clone();
        let mut monitor = Self { link, binder, topology, private, detectors: HashMap::new() };
        for inbound in monitor.binder.inbound_bindings(&monitor.topology) {
            monitor.check_deletion(&inbound.bind.source).await?;
        }
        Ok(monitor)
    }

    /// Declares what only the consuming connection may declare.
    pub(super) async fn declare_private(&self, consuming: &Link) -> Result<(), Error> {
        self.topology.declare_private_queues(consuming).await?;
        for inbound in &self.private {
            inbound.bind.add(consuming).await?;
        }
        Ok(())
    }

    /// Restores what is missing. An error is a loss that it found, whether or not it is repaired.
    ///
    /// AMQP cannot look a binding up, so each is made again, which changes nothing if it is there.
    pub(super) async fn restore(&mut self, consuming: Option<&Link>) -> Result<(), Error> {
        let binder = self.binder.clone();
        let _no_unbind = binder.changes.read().await;
        // A copy that finds a retry or held queue missing declares it, so those are left out.
        let own = own_bindings(&self.topology, |bind| {
            !self.topology.leads_to_waiting_queue(bind)
                && !self.topology.leads_to_private_queue(bind)
        });

        let mut outcome = Ok(());
        for inbound in own {
            outcome = outcome.and(self.rebind(&inbound).await?);
        }
        for inbound in binder.inbound_bindings(&self.topology) {
            let rebound = self.rebind(&inbound).await?;
            outcome = outcome.and(rebound).and(self.check_deletion(&inbound.bind.source).await);
        }
        let Some(consuming) = consuming else { return outcome };
        for InboundBinding { source, bind } in &self.private {
            // A refusal would end the consuming connection, and its queue with it.
            if let Err(error) = self.link.get().await?.find_exchange(&bind.source).await {
                outcome = outcome.and(Err(error.into()));
                if source.declare(&mut self.link).await.is_err() {
                    continue;
                }
            }
            bind.add(consuming).await?;
        }
        outcome
    }

    /// The inner error is a refusal, after which other bindings can still be made.
    async fn rebind(&mut self, inbound: &InboundBinding) -> Result<Result<(), Error>, Error> {
        match inbound.bind.add(self.link.get().await?).await {
            Err(error) if error.kind() == ErrorKind::Refused => {
                self.topology.shared().declare(&mut self.link).await?;
                Ok(inbound.declare(&mut self.link).await.and(Err(error)))
            }
            bound => bound.map(Ok),
        }
    }

    /// Fails if `exchange` was deleted since the last call, though its publisher may have declared
    /// it again at once.
    async fn check_deletion(&mut self, exchange: &str) -> Result<(), Error> {
        let was_deleted = match self.detectors.get(exchange) {
            Some(Some(detector)) if !detector.exists(&mut self.link).await? => true,
            None if !self.topology.is_private() => false,
            _ => return Ok(()),
        };
        let detector =
            DeletionDetector::declare(&mut self.link, self.topology.consumed_queue()?, exchange)
                .await?;
        self.detectors.insert(exchange.to_owned(), detector);
        if !was_deleted {
            return Ok(());
        }
        let cause = format!("the exchange {exchange:?} was deleted, and its bindings with it");
        Err(Error::new(ErrorKind::Connection, cause).with_fix(
            "the bindings are restored; publish again what was sent to the exchange meanwhile",
        ))
    }
}

/// Some of the bindings that `topology` itself lists.
fn own_bindings(topology: &Topology, wanted: impl Fn(&Bind) -> bool) -> Vec<InboundBinding> {
    let binds = topology.binds.iter().filter(|bind| wanted(bind)).cloned();
    binds.map(|bind| InboundBinding { source: topology.shared(), bind }).collect()
}
