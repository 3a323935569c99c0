//! The task that keeps a subscription attached to its queue.

use std::{sync::Arc, time::Duration};

use dispatcher_amqp_link::{self as amqp, Link};
use dispatcher_io::Reconnect;
use futures_util::FutureExt;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    acks::{self, Settlement},
    attach::{self, Deliveries},
    copy::Copier,
    crashes::CrashCounter,
    held_reader::HeldReader,
    metrics::Metrics,
    monitor::{CHECK_INTERVAL, Monitor},
    options::ConsumeOptions,
    pipeline::Pipeline,
    prefetch::Prefetch,
    progress::Progress,
    readers::Reader,
    scheduler::Scheduler,
    session::Session,
    status::Status,
};
use crate::{Error, Route, Topology, route::consumers, state::BrokerState};

/// How often a standby checks whether the queue is free.
const STANDBY_INTERVAL: Duration = Duration::from_millis(250);
/// How often a subscription looks for a stall, and cleans up its crash counts.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);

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
    prefetch: Arc<Prefetch>,
    progress: Arc<Progress>,
    metrics: Metrics,
    crashes: Option<Arc<CrashCounter>>,
}

/// Why a connection no longer consumes.
enum Ending {
    Stopped,
    Lost(Error),
    /// The next connection needs another prefetch.
    Resized,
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
        let topology = route.topology();
        let queue = topology.consumed_queue()?.to_owned();
        let reader = state.readers.add(Reader {
            queue: queue.clone(),
            handlers: pipeline.chain.router.describe_handlers(),
            bindings: consuming.binds.iter().map(|bind| format!("{bind:?}")).collect(),
        })?;
        consuming.check()?;
        let bytes =
            if topology.goes_with_consumer() { usize::MAX } else { consuming.prefetch_bytes };
        let mut this = Self {
            prefetch: Prefetch::new(consuming.prefetch, bytes),
            progress: Progress::new(consuming.stall_timeout()),
            metrics: Metrics::register(route, &topology, &queue),
            crashes: CrashCounter::new(state, topology, consuming.prefetch),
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
        };
        let attached = stopping.run_until_cancelled(this.attach(false)).await;
        let (monitor, active) = attached.ok_or_else(Error::closed)??;
        let status = this.status.subscribe();
        tokio::spawn(async move {
            let upkeep = this.upkeep();
            tokio::join!(this.run(monitor, active), upkeep);
            if let Some(crashes) = &this.crashes {
                let _ = timeout(Duration::from_secs(2), crashes.close()).await;
            }
            // `stop` returns once the supervisor is dropped, and the queue must be free by then.
            drop((reader, this, running));
        });
        Ok(status)
    }

    /// Declares, binds, and consumes unless it has to stand by.
    async fn attach(&mut self, was_active: bool) -> Result<(Monitor, Option<Active>), Error> {
        let topology = attach::topology(&self.route, &self.pipeline)?;
        topology.consumed_queue()?.clone_into(&mut self.queue);
        let binds = &mut self.consuming.binds;
        let mut monitor = Monitor::declare(&self.state.binder, topology, binds).await?;
        // After a loss, the consumer that is in the way may be our own dead connection.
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
                Some(Err(error)) => Ending::Lost(error),
                None => Ending::Stopped,
            };
            match ending {
                Ending::Stopped => break monitor.link.close().await,
                Ending::Lost(error) => self.report(Err(error)),
                Ending::Resized => {
                    let (queue, prefetch) = (&self.queue, self.prefetch.count());
                    tracing::info!(
                        queue,
                        prefetch,
                        "reconnecting with a new prefetch count, to fit the \
                         size of the messages to prefetch_bytes"
                    );
                }
            }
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
        // On a direct connection, one message's headers can end the connection or overflow the stack.
        let name = format!("{} (consuming)", self.queue);
        let link = self.state.connector.open_repairing(&name).await?;
        monitor.declare_private(&link).await?;
        if monitor.topology.has_held_queue && !attach::take_lock(&link, &monitor.topology).await? {
            link.close().await;
            return Ok(None);
        }
        self.reconnect.connected();
        let active = self.consume(&monitor.topology, link).await;
        active.map(Some).map_err(|error| attach::explain(error, &self.queue))
    }

    async fn consume(&self, topology: &Topology, link: Link) -> Result<Active, amqp::Error> {
        let stopping = self.stopping.child_token();
        let (sender, settlements) = mpsc::channel(self.consuming.prefetch.into());
        let session = Arc::new(Session {
            state: self.state.clone(),
            pipeline: self.pipeline.clone(),
            slots: self.slots.clone(),
            handler_timeout: self.consuming.handler_timeout,
            crashes: self.crashes.clone(),
            progress: self.progress.clone(),
            metrics: self.metrics.clone(),
            window: self.prefetch.window(stopping.clone()),
            stopping,
            liveness: link.liveness().clone(),
            settlements: sender,
            copier: Copier::new(&self.queue, &link),
            topology: Arc::new(topology.shared()),
            held: Default::default(),
            held_changed: Default::default(),
            loaded: Default::default(),
            republishing: Default::default(),
        });
        // Once it is closed, a wait ends whenever it is empty.
        session.republishing.close();
        let mut held = None;
        if topology.has_held_queue {
            held = Some(HeldReader::open(session.clone(), &link, &self.consuming).await?);
        }
        let consume =
            async |queue| attach::consume(&link, queue, &self.consuming, &session.window).await;
        let (messages, ready_queue) = (consume(&self.queue).await?, topology.ready_queue());
        let mut deliveries = Deliveries { messages, retries: None };
        if topology.has_retry_queues {
            deliveries.retries = Some(consume(&ready_queue).await?);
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
                tracing::info!(queue, "took over the queue, since its other consumer has gone");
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
            let was_active = !self.status.borrow().is_standby;
            match self.attach(was_active).await {
                Ok(attached) => {
                    self.report(Ok(()));
                    return attached;
                }
                Err(error) => self.report(Err(error)),
            }
        }
    }

    /// Consumes until the session ends.
    async fn serve(&mut self, monitor: &mut Monitor, active: Active) -> Ending {
        let Active { link, session, deliveries, held, settlements } = active;
        let finished = CancellationToken::new();
        let receive = async {
            self.receive(&session, &link, deliveries, held).await;
            if session.stopping.is_cancelled() && !self.stopping.is_cancelled() {
                // One slow handler must not keep all other messages waiting.
                let ended = timeout(self.state.drain_timeout, link.liveness().ended());
                let interrupt = self.stopping.run_until_cancelled(ended);
                self.scheduler.finish_running(interrupt).await;
            }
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

        let is_resized = session.stopping.is_cancelled() && link.liveness().failure().is_none();
        link.close().await;
        self.scheduler.drop_waiting();
        match is_resized {
            _ if self.stopping.is_cancelled() => Ending::Stopped,
            true => Ending::Resized,
            false => Ending::Lost(link.liveness().ended().await.into()),
        }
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
                return "another consumer has joined the ordered queue, which \
                    can have only one; stop that consumer"
                    .to_owned();
            }
            session.window.grow_if_due();
        }
    }

    fn report(&self, outcome: Result<(), Error>) {
        self.status.send_modify(|status| status.set_outage(&self.queue, outcome.err()));
    }

    /// Runs beside the connections, until a stop.
    fn upkeep(&self) -> impl Future<Output = ()> + use<> {
        let (queue, status) = (self.queue.clone(), self.status.clone());
        let (progress, crashes) = (self.progress.clone(), self.crashes.clone());
        let rounds = async move {
            let (mut last_progress, mut last_round) = (Instant::now(), Instant::now());
            loop {
                sleep(UPKEEP_INTERVAL).await;
                let round = std::mem::replace(&mut last_round, Instant::now()).elapsed();
                if status.borrow().outage.is_none() {
                    let stall = progress.check(&mut last_progress).err();
                    status.send_modify(|status| status.set_stall(&queue, stall));
                } else {
                    // A lost connection has no messages, which is neither progress nor a stall.
                    last_progress += round;
                }
                if let Some(crashes) = &crashes {
                    crashes.clean_up().await;
                }
            }
        };
        self.stopping.clone().run_until_cancelled_owned(rounds).map(drop)
    }
}
