//! Binds publishing routes to consuming ones.

use std::sync::{Arc, Mutex};

use tokio::sync::RwLock;

use crate::{
    Binding, Connector, Error, Route, Topology, lock,
    route::{AdminLink, Bind, Target},
};

/// Declares two routes and binds them. Use it in a setup program whose RabbitMQ user has wider
/// permissions than the applications do.
///
/// ```no_run
/// use dispatcher_bus::{Binder, Connector, Route};
///
/// # async fn example() -> Result<(), dispatcher_bus::Error> {
/// let binder = Binder::new(Connector::from_uri("amqp://admin:secret@localhost")?);
/// let (orders, billing) = (Route::publisher("shop", "orders"), Route::subscriber("shop", "billing"));
/// binder.bind(&orders, &billing, "order.placed").await?;
/// binder.bind(&orders, &billing, "order.cancelled").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Binder {
    connector: Connector,
    name: String,
    made: Arc<Mutex<Vec<InboundBinding>>>,
    /// Keeps a subscription from restoring a binding while it is being removed.
    pub(crate) changes: Arc<RwLock<()>>,
}

/// A binding, with what its source declares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InboundBinding {
    pub(crate) source: Topology,
    pub(crate) bind: Bind,
}

impl Binder {
    /// Makes a binder that needs no [`Broker`](crate::Broker). Each call opens a connection and
    /// closes it.
    pub fn new(connector: Connector) -> Self {
        Self::named(connector, "binder".to_owned())
    }

    /// Lets the messages of `from` that match `binding` reach `to`. A pair of routes can have any
    /// number of bindings. For a listener it binds the route's exchange, and so every listener.
    pub async fn bind(
        &self,
        from: &Route,
        to: &Route,
        binding: impl Into<Binding>,
    ) -> Result<(), Error> {
        let to = to.topology();
        let inbound = InboundBinding::new(from, target(&to)?, binding.into())?;
        let mut link = self.admin_link();
        to.shared().declare(&mut link).await?;
        inbound.declare(&mut link).await?;
        link.close().await;
        self.remember(inbound);
        Ok(())
    }

    /// Removes a binding, if it is there.
    pub async fn unbind(
        &self,
        from: &Route,
        to: &Route,
        binding: impl Into<Binding>,
    ) -> Result<(), Error> {
        let InboundBinding { bind, .. } =
            InboundBinding::new(from, target(&to.topology())?, binding.into())?;
        let _no_restore = self.changes.write().await;
        lock(&self.made).retain(|made| made.bind != bind);
        let mut link = self.admin_link();
        bind.remove(link.get().await?).await?;
        link.close().await;
        Ok(())
    }

    pub(crate) fn named(connector: Connector, name: String) -> Self {
        Self { connector, name, made: Arc::default(), changes: Arc::default() }
    }

    pub(crate) fn admin_link(&self) -> AdminLink {
        AdminLink::new(self.connector.clone(), self.name.clone())
    }

    pub(crate) fn remember(&self, inbound: InboundBinding) {
        let mut made = lock(&self.made);
        if !made.iter().any(|known| known.bind == inbound.bind) {
            made.push(inbound);
        }
    }

    /// The bindings made so far that lead to a consuming route.
    pub(crate) fn inbound_bindings(&self, route: &Topology) -> Vec<InboundBinding> {
        let target = target(route).ok();
        self.made_where(|bind| Some(&bind.target) == target.as_ref())
    }

    /// Declares what a publisher needs, with the bindings that went if `exchange` was deleted.
    pub(crate) async fn restore(&self, topology: &Topology, exchange: &str) -> Result<(), Error> {
        let mut link = self.admin_link();
        topology.declare(&mut link).await?;
        for InboundBinding { bind, .. } in self.made_where(|bind| bind.source == exchange) {
            match bind.add(link.get().await?).await {
                Ok(()) => {}
                Err(error) if error.is_transient() => return Err(error),
                // The queue has gone, and its consumer binds again when it brings it back.
                Err(error) => {
                    tracing::warn!(%error, "a binding was not restored; if its queue was deleted, \
                        the subscription declares both again")
                }
            }
        }
        link.close().await;
        Ok(())
    }

    fn made_where(&self, wanted: impl Fn(&Bind) -> bool) -> Vec<InboundBinding> {
        lock(&self.made).iter().filter(|inbound| wanted(&inbound.bind)).cloned().collect()
    }
}

impl InboundBinding {
    pub(crate) fn new(from: &Route, target: Target, binding: Binding) -> Result<Self, Error> {
        let source = from.topology().shared();
        let bind = Bind { source: source.source()?.to_owned(), target, binding };
        Ok(Self { source, bind })
    }

    pub(crate) async fn declare(&self, link: &mut AdminLink) -> Result<(), Error> {
        if self.source.declare_exchanges(link).await? && self.bind.binding == Binding::all() {
            let (exchange, fix) =
                (&self.bind.source, "call `bind` once for each routing key that you want");
            tracing::warn!(
                exchange,
                fix,
                "this is a direct exchange, so Binding::all() matches \
                 only the literal routing key \"#\""
            );
        }
        self.source.declare_queues(link).await?;
        self.bind.add(link.get().await?).await
    }
}

fn target(route: &Topology) -> Result<Target, Error> {
    let queue = route.consumed_queue()?;
    match &route.publish_to {
        _ if !route.is_private() => Ok(Target::Queue(queue.to_owned())),
        Some(exchange) => Ok(Target::Exchange(exchange.clone())),
        None => Err(Error::config(format!(
            "the queue {queue:?} is exclusive, so only its own connection can bind it"
        ))
        .with_fix("call `bind` on the subscriber")),
    }
}
