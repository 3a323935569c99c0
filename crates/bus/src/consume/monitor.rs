//! Declares a subscription's exchanges and bindings, and restores them after a loss, which the
//! broker does not announce.

use std::{collections::HashMap, time::Duration};

use dispatcher_amqp_link::Link;

use crate::{
    Binder, Binding, Error, ErrorKind, Route, Topology,
    binder::Inflow,
    route::{AdminLink, Sentinel, Target},
};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Monitor {
    pub(super) link: AdminLink,
    binder: Binder,
    topology: Topology,
    /// The bindings of a private queue, which only the consuming connection can make.
    private: Vec<Inflow>,
    /// By source exchange. `None` if the user may not bind a sentinel to it.
    sentinels: HashMap<String, Option<Sentinel>>,
}

impl Monitor {
    /// Declares all that any connection may declare.
    pub(super) async fn declare(
        binder: &Binder,
        topology: &Topology,
        binds: &mut Vec<(Route, Binding)>,
    ) -> Result<Self, Error> {
        let mut link = binder.admin_link();
        topology.shared().declare(&mut link).await?;
        for inflow in binder.inflows(topology) {
            inflow.declare(&mut link).await?;
        }
        let (mut private, mut own) = (inflows(topology.private(), topology), Vec::new());
        for (from, binding) in &*binds {
            let queue = Target::Queue(topology.inbox()?.to_owned());
            let inflow = Inflow::new(from, queue, binding.clone())?;
            if topology.is_private() {
                inflow.source.declare(&mut link).await?;
                private.push(inflow);
            } else {
                inflow.declare(&mut link).await?;
                own.push(inflow);
            }
        }
        // The binder keeps them from now on, so that a publisher can restore one and `unbind` is
        // for good. Those of a private queue are made anew with each queue.
        if !topology.is_private() {
            own.into_iter().for_each(|inflow| binder.remember(inflow));
            binds.clear();
        }
        let (binder, topology) = (binder.clone(), topology.clone());
        let mut monitor = Self { link, binder, topology, private, sentinels: HashMap::new() };
        for inflow in monitor.binder.inflows(&monitor.topology) {
            monitor.check_sentinel(&inflow.bind.source).await?;
        }
        Ok(monitor)
    }

    pub(super) async fn bind_private(&self, consuming: &Link) -> Result<(), Error> {
        for inflow in &self.private {
            inflow.bind.add(consuming).await?;
        }
        Ok(())
    }

    /// Restores what is missing. An error is a loss that it found, whether or not it is mended.
    ///
    /// AMQP cannot look a binding up, so each is made again, which changes nothing if it is there.
    pub(super) async fn restore(&mut self, consuming: Option<&Link>) -> Result<(), Error> {
        let binder = self.binder.clone();
        let _no_unbind = binder.changes().read().await;
        // A copy that finds a retry or held queue missing declares it, so those are left out.
        let mut own = self.topology.shared();
        own.binds.retain(|bind| !self.topology.leads_to_waiting_queue(bind));

        let mut outcome = Ok(());
        for inflow in inflows(own, &self.topology) {
            outcome = outcome.and(self.rebind(&inflow).await?);
        }
        for inflow in binder.inflows(&self.topology) {
            let rebound = self.rebind(&inflow).await?;
            outcome = outcome.and(rebound).and(self.check_sentinel(&inflow.bind.source).await);
        }
        let Some(consuming) = consuming else { return outcome };
        for Inflow { source, bind } in &self.private {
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
    async fn rebind(&mut self, inflow: &Inflow) -> Result<Result<(), Error>, Error> {
        match inflow.bind.add(self.link.get().await?).await {
            Err(error) if error.kind() == ErrorKind::Refused => {
                self.topology.shared().declare(&mut self.link).await?;
                Ok(inflow.declare(&mut self.link).await.and(Err(error)))
            }
            bound => bound.map(Ok),
        }
    }

    /// Fails if `exchange` was deleted since the last call, though its publisher may have declared
    /// it again at once.
    async fn check_sentinel(&mut self, exchange: &str) -> Result<(), Error> {
        let was_deleted = match self.sentinels.get(exchange) {
            Some(Some(sentinel)) if !sentinel.exists(&mut self.link).await? => true,
            None if !self.topology.is_private() => false,
            _ => return Ok(()),
        };
        let sentinel = Sentinel::declare(&mut self.link, self.topology.inbox()?, exchange).await?;
        self.sentinels.insert(exchange.to_owned(), sentinel);
        if !was_deleted {
            return Ok(());
        }
        let cause = format!("the exchange {exchange:?} was deleted, and its bindings with it");
        Err(Error::new(ErrorKind::Connection, cause).with_fix(
            "the bindings are restored; publish again what was sent to the exchange meanwhile",
        ))
    }
}

/// The bindings of `part`, whose sources `whole` declares.
fn inflows(part: Topology, whole: &Topology) -> Vec<Inflow> {
    part.binds.into_iter().map(|bind| Inflow { source: whole.shared(), bind }).collect()
}
