//! The task that keeps a subscription attached to its queue.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use amqprs::{
    FieldValue,
    channel::{BasicConsumeArguments, BasicQosArguments, ConsumerMessage},
};
use dispatcher_amqp_link::{Link, set_header};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    acks::{self, Settlement},
    copy,
    job::{Job, Session},
    lanes::Lanes,
    options::Intake,
    pipeline::Pipeline,
};
use crate::{
    Error, ErrorKind, LinkError, LinkErrorKind, Route, Topology,
    binder::Inflow,
    broker::Core,
    lock,
    redial::Redial,
    route::{Target, consumers},
};

/// After this many short-lived connections in a row, a message is the likely cause.
const SUSPICIOUS_LOSSES: u32 = 3;

#[derive(Default)]
pub(super) struct Status {
    pub(super) outage: Option<Error>,
    pub(super) resumptions: u64,
}

pub(super) struct Supervisor {
    core: Arc<Core>,
    route: Route,
    intake: Intake,
    pipeline: Arc<Pipeline>,
    status: watch::Sender<Status>,
    slots: Arc<Semaphore>,
    lanes: Arc<Mutex<Lanes<Job>>>,
    jobs: TaskTracker,
    stopping: CancellationToken,
    aborting: CancellationToken,
    redial: Redial,
}

pub(super) struct Attached {
    link: Link,
    session: Arc<Session>,
    /// The prefetch bounds it.
    deliveries: mpsc::UnboundedReceiver<ConsumerMessage>,
    settlements: mpsc::Receiver<(u64, Settlement)>,
}

impl Supervisor {
    pub(super) fn new(
        core: Arc<Core>,
        route: Route,
        intake: Intake,
        pipeline: Arc<Pipeline>,
        stopping: CancellationToken,
    ) -> Result<Self, Error> {
        if intake.concurrency == 0 || intake.prefetch == 0 {
            return Err(Error::config("the concurrency and the prefetch must be at least 1"));
        }
        Ok(Self {
            slots: Arc::new(Semaphore::new(intake.concurrency.into())),
            core,
            route,
            intake,
            pipeline,
            status: watch::Sender::default(),
            lanes: Arc::new(Mutex::new(Lanes::new())),
            jobs: TaskTracker::new(),
            stopping,
            aborting: CancellationToken::new(),
            redial: Redial::new(),
        })
    }

    pub(super) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Connects, declares and consumes. A refusal costs only this new connection.
    pub(super) async fn attach(&mut self) -> Result<Attached, Error> {
        let mut topology = self.route.topology();
        let (queue, retry) = (topology.inbox()?.to_owned(), self.pipeline.stages.retry);
        let parks = topology.can_park() && !self.pipeline.is_ordered() && retry.after(1).is_some();
        if parks {
            topology = topology.with_retries(&retry.delays());
        } else if !topology.no_ack {
            retry.check_hold()?;
        }
        let link = self.core.connector.open(&format!("{queue} (consuming)")).await?;
        topology.declare(&link).await?;
        self.bind(&link, &topology, &queue).await?;
        let resuming = self.status.borrow().outage.is_some();
        if resuming && self.pipeline.is_ordered() && !topology.has_single_consumer() {
            Self::outwait_old_connection(&link, &queue).await?;
        }

        let qos = BasicQosArguments::new(0, self.intake.prefetch, false);
        let mut consume = BasicConsumeArguments::new(&queue, "");
        consume.exclusive = self.intake.exclusive;
        if let Some(priority) = self.intake.priority {
            set_header(&mut consume.arguments, "x-priority", FieldValue::I(priority))?;
        }
        let consuming = link.call(format!("consume from {queue:?}"), async move |channel| {
            channel.basic_qos(qos).await?;
            channel.basic_consume_rx(consume).await
        });
        self.redial.connected();
        let (_, deliveries) = consuming.await.map_err(|error| self.note_loss(error))?;

        let (sender, settlements) = mpsc::channel(self.intake.prefetch.into());
        let session = Arc::new(Session {
            core: self.core.clone(),
            pipeline: self.pipeline.clone(),
            slots: self.slots.clone(),
            stopping: self.stopping.clone(),
            liveness: link.liveness().clone(),
            settlements: sender,
            queue,
            topology: Arc::new(topology.shared()),
            parks,
            frame_max: link.frame_max(),
        });
        Ok(Attached { link, session, deliveries, settlements })
    }

    pub(super) async fn run(mut self, mut attached: Attached) {
        let stopping = self.stopping.clone();
        loop {
            let queue = attached.session.queue.clone();
            let Some(ending) = self.serve(attached).await else { break };
            match stopping.run_until_cancelled(self.resume(&queue, ending)).await {
                Some(next) => attached = next,
                None => break,
            }
        }
        self.drain().await;
        self.status.send_modify(|status| status.outage = Some(Error::closed()));
    }

    async fn bind(&mut self, link: &Link, topology: &Topology, queue: &str) -> Result<(), Error> {
        let binder = &self.core.binder;
        for inflow in binder.inflows(topology) {
            inflow.declare(link).await?;
        }
        let mut own = Vec::new();
        for (from, binding) in &self.intake.binds {
            let inflow = Inflow::new(from, Target::Queue(queue.to_owned()), binding.clone())?;
            inflow.declare(link).await?;
            own.push(inflow);
        }
        // The binder keeps them from now on, so that a publisher can restore one and `unbind` is
        // for good. Those of a private queue are made anew with each queue.
        if !topology.is_private() {
            own.into_iter().for_each(|inflow| binder.remember(inflow));
            self.intake.binds.clear();
        }
        Ok(())
    }

    /// Until the broker notices that a connection has died, it keeps that connection's messages
    /// for it, and would hand a new one the messages behind them.
    async fn outwait_old_connection(link: &Link, queue: &str) -> Result<(), Error> {
        let deadline = Instant::now() + 4 * link.heartbeat();
        while consumers(link, queue).await? > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }

    async fn resume(&mut self, queue: &str, mut error: Error) -> Attached {
        loop {
            tracing::warn!(queue, %error, fix = error.fix(), "subscribing again");
            self.status.send_modify(|status| status.outage = Some(error));
            self.redial.wait().await;
            match self.attach().await {
                Ok(attached) => {
                    tracing::info!(queue, "subscribed again");
                    self.status.send_modify(|status| {
                        *status = Status { outage: None, resumptions: status.resumptions + 1 };
                    });
                    return attached;
                }
                Err(next) => error = next,
            }
        }
    }

    /// Consumes until a stop, or until a loss, which it returns.
    async fn serve(&mut self, attached: Attached) -> Option<Error> {
        let Attached { link, session, mut deliveries, settlements } = attached;
        let finished = CancellationToken::new();
        let receive = async {
            while let Some(Some(delivery)) = session.unless_over(deliveries.recv()).await {
                self.admit(&session, delivery).await;
            }
            if self.stopping.is_cancelled() {
                self.drain().await;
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
        tokio::join!(receive, settle);

        let ending = match self.stopping.is_cancelled() {
            true => None,
            false => Some(self.why_ended(&link).await),
        };
        link.close().await;
        lock(&self.lanes).drop_waiting();
        ending
    }

    /// Starts a delivery or lines it up behind its key. Waiting here for a slot keeps the queue's
    /// order among the messages that start.
    async fn admit(&self, session: &Arc<Session>, delivery: ConsumerMessage) -> Option<()> {
        let (deliver, original) = (delivery.deliver?, delivery.basic_properties?);
        let address = (&**deliver.exchange(), &**deliver.routing_key());
        let (mut received, history) =
            copy::read(&session.queue, address, &original, delivery.content?);
        received.redelivered = deliver.redelivered();
        let (message, undecodable) =
            self.pipeline.decode(received, history.attempts.saturating_add(1));
        let (key, tag) = (message.key.clone(), deliver.delivery_tag());
        let mut job = Job { session: session.clone(), tag, message, undecodable, original };
        if let Some(key) = &key {
            job = lock(&self.lanes).enter(key.clone(), job)?;
        }
        // With none the session is over, and the job ends at once and frees its key.
        let slot = session.slot().await;
        let lane = key.map(|key| (key, self.lanes.clone()));
        let work = async move {
            job.run(slot).await;
            while let Some(job) = lane.as_ref().and_then(|(key, lanes)| lock(lanes).next(key)) {
                job.run(None).await;
            }
        };
        self.jobs.spawn(self.aborting.clone().run_until_cancelled_owned(work));
        Some(())
    }

    async fn drain(&self) {
        if self.jobs.close() && timeout(self.core.drain_timeout, self.jobs.wait()).await.is_err() {
            tracing::warn!(handlers = self.jobs.len(), "cancelling handlers that did not finish");
            self.aborting.cancel();
        }
    }

    /// A cancel and a dying channel both close the receiver. A request tells them apart.
    async fn why_ended(&mut self, link: &Link) -> Error {
        let qos = BasicQosArguments::new(0, 1, false);
        match link.call("consume", async move |channel| channel.basic_qos(qos).await).await {
            Err(error) => self.note_loss(error),
            Ok(()) => {
                self.redial.lost();
                Error::new(ErrorKind::Connection, "the broker cancelled the consumer")
            }
        }
    }

    fn note_loss(&mut self, error: LinkError) -> Error {
        if self.redial.lost() < SUSPICIOUS_LOSSES || error.kind() != LinkErrorKind::Lost {
            return error.into();
        }
        Error::from(error).with_fix(
            "if the network is sound, look for a message with a header that is not UTF-8, and remove it from the queue",
        )
    }
}
