//! The task that keeps a subscription attached to its queue.

use std::{sync::Arc, time::Duration};

use dispatcher_amqp_link::{self as amqp, Link};
use dispatcher_io::Reconnect;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    acks::{self, Settlement},
    attach::{self, Deliveries},
    copy::Copier,
    held_reader::HeldReader,
    monitor::{CHECK_INTERVAL, Monitor},
    options::ConsumeOptions,
    pipeline::Pipeline,
    readers::Reader,
    scheduler::Scheduler,
    session::Session,
};
use crate::{Error, Route, Topology, route::consumers, state::BrokerState};

/// How often a standby checks whether the queue is free.
const STANDBY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Status {
    pub(super) outage: Option<Error>,
    pub(super) is_standby: bool,
    pub(super) resumptions: u64,
}

pub(super) struct Supervisor {
    state: Arc<BrokerState>,
    route: Route,
    /// A listener's queue has a new name for each connection.
    queue: String,
    consuming: ConsumeOptions,
    pipeline: Arc<Pipeline>,
    status: watch::Sender<Status>,
    slots: Arc<Semaphore>,
    scheduler: Scheduler,
    stopping: CancellationToken,
    reconnect: Reconnect,
    /// Whether the last connection may have been ended by a message that amqprs cannot read.
    needs_repairing_link: bool,
}

struct Active {
    link: Link,
    session: Arc<Session>,
    deliveries: Deliveries,
    held: Option<HeldReader>,
    settlements: mpsc::Receiver<(u64, Settlement)>,
}

impl Supervisor {
    /// Makes the first connection, and spawns the task that runs until `stopping` is cancelled.
    pub(super) async fn start(
        state: &Arc<BrokerState>,
        route: &Route,
        consuming: ConsumeOptions,
        pipeline: Arc<Pipeline>,
        stopping: &CancellationToken,
    ) -> Result<watch::Receiver<Status>, Error> {
        let running = state.subscriptions.token();
        if state.stopping.is_cancelled() {
            return Err(Error::closed());
        }
        let queue = route.topology().consumed_queue()?.to_owned();
        let reader = state.readers.add(Reader {
            queue: queue.clone(),
            handlers: pipeline.chain.router.describe_handlers(),
            bindings: consuming.binds.iter().map(|bind| format!("{bind:?}")).collect(),
        })?;
        if consuming.concurrency == 0 || consuming.prefetch == 0 {
            return Err(Error::config("the concurrency and the prefetch must be at least 1"));
        }
        let mut this = Self {
            slots: Arc::new(Semaphore::new(consuming.concurrency.into())),
            state: state.clone(),
            route: route.clone(),
            queue,
            consuming,
            pipeline,
            status: watch::Sender::default(),
            scheduler: Scheduler::default(),
            stopping: stopping.clone(),
            reconnect: Reconnect::default(),
            needs_repairing_link: false,
        };
        let attached = stopping.run_until_cancelled(this.attach()).await;
        let (monitor, active) = attached.ok_or_else(Error::closed)??;
        let status = this.status.subscribe();
        tokio::spawn(async move {
            this.run(monitor, active).await;
            // `stop` returns once the supervisor is dropped, and the queue must be free by then.
            drop((reader, this, running));
        });
        Ok(status)
    }

    /// Declares, binds, and consumes unless it has to stand by.
    async fn attach(&mut self) -> Result<(Monitor, Option<Active>), Error> {
        let topology = attach::topology(&self.route, &self.pipeline)?;
        topology.consumed_queue()?.clone_into(&mut self.queue);
        let binds = &mut self.consuming.binds;
        let mut monitor = Monitor::declare(&self.state.binder, topology, binds).await?;
        // After a loss, the consumer that is in the way may be our own dead connection.
        let was_active =
            matches!(*self.status.borrow(), Status { outage: Some(_), is_standby: false, .. });
        let heartbeats = if was_active { 4 } else { 0 };
        let deadline = Instant::now() + heartbeats * monitor.link.get().await?.heartbeat();
        loop {
            let active = self.activate(&mut monitor).await?;
            if active.is_some() || Instant::now() >= deadline {
                self.status.send_modify(|status| status.is_standby = active.is_none());
                return Ok((monitor, active));
            }
            sleep(STANDBY_INTERVAL).await;
        }
    }

    async fn run(&mut self, mut monitor: Monitor, mut active: Option<Active>) {
        let stopping = self.stopping.clone();
        loop {
            let activated = match active {
                Some(active) => Some(Ok(active)),
                None => stopping.run_until_cancelled(self.stand_by(&mut monitor)).await,
            };
            let ending = match activated {
                Some(Ok(active)) => self.serve(&mut monitor, active).await,
                other => other.and_then(Result::err),
            };
            let Some(error) = ending else { break monitor.link.close().await };
            self.report(Err(error));
            drop(monitor);
            let Some(attached) = stopping.run_until_cancelled(self.resume()).await else { break };
            (monitor, active) = attached;
        }
        self.scheduler.drain(self.state.drain_timeout).await;
        self.status.send_modify(|status| status.outage = Some(Error::closed()));
    }

    /// Starts to consume, unless it is ordered and the queue has another consumer.
    async fn activate(&mut self, monitor: &mut Monitor) -> Result<Option<Active>, Error> {
        if monitor.topology.has_held_queue
            && attach::has_consumer(monitor.link.get().await?, &monitor.topology).await?
        {
            return Ok(None);
        }
        loop {
            let (connector, name) = (&self.state.connector, format!("{} (consuming)", self.queue));
            let is_repairing = std::mem::take(&mut self.needs_repairing_link);
            let link = match is_repairing {
                true => connector.open_repairing(&name).await?,
                false => connector.open(&name).await?,
            };
            monitor.declare_private(&link).await?;
            if monitor.topology.has_held_queue
                && !attach::take_lock(&link, &monitor.topology).await?
            {
                link.close().await;
                self.needs_repairing_link = is_repairing;
                return Ok(None);
            }
            self.reconnect.connected();
            match self.consume(&monitor.topology, link).await {
                Ok(active) => return Ok(Some(active)),
                Err(error) => {
                    self.note_loss(&error);
                    if is_repairing || !self.needs_repairing_link {
                        return Err(attach::explain(error, &self.queue));
                    }
                }
            }
        }
    }

    async fn consume(&self, topology: &Topology, link: Link) -> Result<Active, amqp::Error> {
        let (sender, settlements) = mpsc::channel(self.consuming.prefetch.into());
        let session = Arc::new(Session {
            state: self.state.clone(),
            pipeline: self.pipeline.clone(),
            slots: self.slots.clone(),
            stopping: self.stopping.clone(),
            liveness: link.liveness().clone(),
            settlements: sender,
            copier: Copier::new(&self.queue, &link),
            topology: Arc::new(topology.shared()),
            held: Default::default(),
            held_changed: Default::default(),
            loaded: Default::default(),
            republishing: Default::default(),
            prefetch: self.consuming.prefetch.into(),
        });
        // Once it is closed, a wait ends whenever it is empty.
        session.republishing.close();
        let mut held = None;
        if topology.has_held_queue {
            held = Some(HeldReader::open(session.clone(), &link, &self.consuming).await?);
        }
        let messages = attach::consume(&link, &self.queue, &self.consuming).await?;
        let mut deliveries = Deliveries { messages, retries: None };
        if topology.has_retry_queues {
            deliveries.retries =
                Some(attach::consume(&link, &topology.ready_queue(), &self.consuming).await?);
        }
        Ok(Active { link, session, deliveries, held, settlements })
    }

    async fn stand_by(&mut self, monitor: &mut Monitor) -> Result<Active, Error> {
        let queue = self.queue.clone();
        tracing::info!(queue, "standing by, since an ordered queue can have only one consumer");
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        loop {
            sleep(STANDBY_INTERVAL).await;
            if let Some(active) = self.activate(monitor).await? {
                tracing::info!(queue, "took over the queue");
                self.status.send_modify(|status| status.is_standby = false);
                return Ok(active);
            }
            if Instant::now() >= next_check {
                self.report(monitor.restore(None).await);
                next_check = Instant::now() + CHECK_INTERVAL;
            }
        }
    }

    async fn resume(&mut self) -> (Monitor, Option<Active>) {
        loop {
            self.reconnect.wait().await;
            match self.attach().await {
                Ok(attached) => {
                    self.report(Ok(()));
                    return attached;
                }
                Err(error) => self.report(Err(error)),
            }
        }
    }

    /// Consumes until a stop, or until a loss, which it returns.
    async fn serve(&mut self, monitor: &mut Monitor, active: Active) -> Option<Error> {
        let Active { link, session, deliveries, held, settlements } = active;
        let finished = CancellationToken::new();
        let receive = async {
            self.receive(&session, &link, deliveries, held).await;
            if self.stopping.is_cancelled() {
                self.scheduler.drain(self.state.drain_timeout).await;
            }
            finished.cancel();
        };
        let settle = async {
            tokio::select! {
                biased;
                _ = acks::write(link.channel(), settlements, &finished) => {}
                _ = link.liveness().ended() => {}
            }
        };
        let watch = async {
            if let Some(error) = session.until_ended(self.watch(&session, monitor, &link)).await {
                link.end(error);
            }
        };
        tokio::join!(receive, settle, watch);

        link.close().await;
        self.scheduler.drop_waiting();
        if self.stopping.is_cancelled() {
            return None;
        }
        let error = link.liveness().ended().await;
        self.note_loss(&error);
        Some(error.into())
    }

    async fn receive(
        &self,
        session: &Arc<Session>,
        link: &Link,
        mut deliveries: Deliveries,
        mut held: Option<HeldReader>,
    ) -> Option<()> {
        if let Some(reader) = &mut held {
            let loaded = session.until_ended(reader.load(&self.scheduler)).await?;
            loaded.map_err(|cause| link.end(cause)).ok()?;
        }
        session.loaded.get_or_init(|| ());
        let from_queue = async {
            while let Some(Some(delivery)) = session.until_ended(deliveries.next()).await {
                self.scheduler.receive(session, delivery).await;
            }
        };
        let from_held_queue = async {
            link.end(held?.run(&self.scheduler).await?);
            Some(())
        };
        tokio::join!(from_queue, from_held_queue).1
    }

    /// Keeps the topology in place. It returns only when the connection has to be made anew.
    async fn watch(&self, session: &Session, monitor: &mut Monitor, link: &Link) -> String {
        loop {
            sleep(CHECK_INTERVAL).await;
            let restored = monitor.restore(Some(link)).await;
            self.report(restored.and_then(|()| session.check_loaded()));
            let count = async { consumers(monitor.link.get().await?, &self.queue).await };
            if session.topology.has_held_queue && count.await.is_ok_and(|count| count > 1) {
                return "a consumer that does not stand by has joined the ordered queue".to_owned();
            }
        }
    }

    /// A loss is shown until the next check, so that a health probe can see it.
    fn report(&self, outcome: Result<(), Error>) {
        let queue = &self.queue;
        if let Err(error) = outcome {
            tracing::warn!(queue, %error, fix = error.fix(), "subscribing again");
            self.status.send_modify(|status| status.outage = Some(error));
        } else if self.status.borrow().outage.is_some() {
            tracing::info!(queue, "subscribed again");
            self.status.send_modify(|status| {
                status.outage = None;
                status.resumptions += 1;
            });
        }
    }

    /// A message that amqprs cannot read ends each connection soon after it is made.
    fn note_loss(&mut self, error: &amqp::Error) {
        self.needs_repairing_link =
            !self.reconnect.reset_if_stable() && error.kind() == amqp::ErrorKind::Lost;
    }
}
