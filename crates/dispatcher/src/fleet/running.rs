//! Starts and stops the feeds' tasks, as the slots ask.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::{Fault, Phase};
use dispatcher_runtime::{Budget, Dispatcher, Handle};
#[cfg(feature = "store-mongo")]
use dispatcher_store_mongo::Instance;
use tokio::sync::Semaphore;
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::{sleep, timeout};

use super::handle::Fleet;
use super::shared::Shared;
use super::slots::Run;
use super::{local, reports};
use crate::feed::Feed;
use crate::feeds::Feeds;

/// How many feeds may be connecting at a time. More would make each other's calls time out.
const MAX_STARTING: usize = 32;
/// After this long, a feed that is still connecting lets the next one start.
const START_TIME: Duration = Duration::from_secs(5);
const START_POLL: Duration = Duration::from_millis(10);
const LEAVE_TIME: Duration = Duration::from_millis(500);

/// Feeds that run as tasks of the current Tokio runtime. Dropping this ends them at once: nothing
/// is lost, but some messages are sent again at the next start.
#[derive(Debug)]
#[must_use = "the feeds end when this is dropped"]
pub struct Running {
    /// It has one task, which ends with this set.
    task: JoinSet<Result<(), Fault>>,
    fleet: Fleet,
}

struct Supervisor {
    shared: Arc<Shared>,
    tasks: JoinSet<Result<(), Fault>>,
    /// The id and the name of each task's feed.
    feeds_by_task: HashMap<Id, (String, String)>,
    runs: u64,
    budget: Budget,
    starting: Arc<Semaphore>,
    #[cfg(feature = "store-mongo")]
    instance: Option<Instance>,
    /// The last halt, and whether it came after the request to stop.
    last_halt: Option<(Fault, bool)>,
    crash: Option<Fault>,
}

impl Feeds {
    /// Starts the feeds, and with `[state]` their discovery and their sharing with other instances.
    /// Call it within a Tokio runtime.
    pub fn start(&self) -> Result<Running, Fault> {
        self.validate_publishers()?;
        let shared = Arc::new(Shared::new(self));
        shared.set_feeds(&self.feeds, false);
        if self.context.state.is_none() {
            shared.watch_writes(&self.feeds, None);
        }
        let mut supervisor = Supervisor {
            shared: Arc::clone(&shared),
            tasks: JoinSet::new(),
            feeds_by_task: HashMap::new(),
            runs: 0,
            budget: Budget::new(self.limits.max_in_flight_bytes.0.get()),
            starting: Arc::new(Semaphore::new(MAX_STARTING)),
            #[cfg(feature = "store-mongo")]
            instance: self
                .context
                .state
                .as_ref()
                .map(|it| Instance::new(it, self.context.lease_ttl)),
            last_halt: None,
            crash: None,
        };
        supervisor.reconcile();
        let mut task = JoinSet::new();
        task.spawn(supervisor.run(self.outlives_halts()));
        Ok(Running { task, fleet: Fleet(shared) })
    }
}

impl Running {
    /// The name and the handle of each feed that runs now. A feed that starts again has a new handle.
    pub fn handles(&self) -> Vec<(String, Handle)> {
        let slots = self.fleet.0.slots();
        let runs = slots.all.values().filter_map(|slot| slot.run.as_ref());
        let mut handles =
            Vec::from_iter(runs.map(|run| (run.feed.name.clone(), run.handle.clone())));
        handles.sort_by(|a, b| a.0.cmp(&b.0));
        handles
    }

    /// A handle to watch and reload all the feeds.
    pub fn fleet(&self) -> Fleet {
        self.fleet.clone()
    }

    /// Runs until `stop` completes, and then stops the feeds cleanly. A feed that halts leaves the
    /// others running. Without `[state]` and `watch_config`, it also returns once every feed has ended.
    ///
    /// # Errors
    ///
    /// The fault of the last feed that halted. Once `stop` has completed, earlier halts are not
    /// returned, since the log has reported them.
    pub async fn run_until(mut self, stop: impl Future) -> Result<(), Fault> {
        let ended = tokio::select! {
            ended = self.task.join_next() => ended,
            _ = stop => {
                self.fleet.0.slots().is_stopping = true;
                self.fleet.0.changed.notify_one();
                self.task.join_next().await
            }
        };
        ended.unwrap_or(Ok(Ok(()))).unwrap_or_else(|crash| Err(crashed("the supervisor", &crash)))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.fleet.0.stop_watching();
    }
}

impl Supervisor {
    async fn run(mut self, outlives_halts: bool) -> Result<(), Fault> {
        let (shared, follow) = (Arc::clone(&self.shared), self.follow_state());
        tokio::select! {
            () = self.supervise(outlives_halts) => {}
            never = follow => match never {},
            never = reports::write_reports(&shared) => match never {},
        }
        #[cfg(feature = "store-mongo")]
        if let Some(instance) = &self.instance {
            // A lease that could not be ended runs out by itself.
            let _ = timeout(LEAVE_TIME, instance.leave()).await;
        }
        let is_stopping = shared.slots().is_stopping;
        let halt = self.last_halt.filter(|(_, was_stopping)| *was_stopping || !is_stopping);
        self.crash.or(halt.map(|(halt, _)| halt)).map_or(Ok(()), Err)
    }

    fn follow_state(&self) -> impl Future<Output = Infallible> + use<> {
        let shared = Arc::clone(&self.shared);
        #[cfg(feature = "store-mongo")]
        let central = shared.config().context.state.clone().zip(self.instance.clone());
        async move {
            #[cfg(feature = "store-mongo")]
            if let Some((state, instance)) = &central {
                return super::central::coordinate(&shared, state, instance).await;
            }
            local::follow_controls(&shared).await
        }
    }

    async fn supervise(&mut self, outlives_halts: bool) {
        loop {
            self.reconcile();
            if self.tasks.is_empty() {
                let slots = self.shared.slots();
                if slots.is_stopping || !outlives_halts && slots.have_all_ended() {
                    return;
                }
            }
            tokio::select! {
                Some(ended) = self.tasks.join_next_with_id() => self.ended(ended),
                () = self.shared.changed.notified() => {}
            }
            while let Some(ended) = self.tasks.try_join_next_with_id() {
                self.ended(ended);
            }
        }
    }

    fn reconcile(&mut self) {
        let shared = Arc::clone(&self.shared);
        let mut slots = shared.slots();
        let (is_stopping, idle_interval) = (slots.is_stopping, slots.idle_checkpoint_interval());
        for (id, slot) in &mut slots.all {
            let should_run = slot.should_run() && !is_stopping;
            match &mut slot.run {
                Some(run) if should_run && Arc::ptr_eq(&run.feed, &slot.feed) => {
                    run.handle.set_idle_checkpoint_interval(idle_interval);
                }
                Some(run) if !run.is_stopping => {
                    run.is_stopping = true;
                    run.handle.stop();
                }
                None if should_run => match self.dispatcher(&slot.feed, idle_interval) {
                    Ok(dispatcher) => slot.run = Some(self.spawn(id, &slot.feed, dispatcher)),
                    Err(fault) => {
                        tracing::error!(
                            feed = slot.feed.name,
                            fix = fault.fix(),
                            "halted: {fault}"
                        );
                        slot.halt = Some(fault);
                    }
                },
                _ => {}
            }
        }
    }

    fn dispatcher(&self, feed: &Feed, idle_interval: Duration) -> Result<Dispatcher, Fault> {
        let mut feed = feed.clone();
        feed.settings.idle_checkpoint_interval = idle_interval;
        #[cfg(feature = "store-mongo")]
        if let Some(instance) = &self.instance {
            feed.settings.lease_ttl = instance.feed_ttl();
            feed.store.share_lease(instance);
        }
        Ok(feed.dispatcher()?.budget(self.budget.clone()))
    }

    fn spawn(&mut self, id: &str, feed: &Arc<Feed>, dispatcher: Dispatcher) -> Run {
        let handle = dispatcher.handle();
        let task = self.tasks.spawn(run_in_turn(dispatcher, Arc::clone(&self.starting)));
        self.feeds_by_task.insert(task.id(), (id.to_owned(), feed.name.clone()));
        self.runs += 1;
        Run { handle, feed: Arc::clone(feed), number: self.runs, is_stopping: false }
    }

    fn ended(&mut self, ended: Result<(Id, Result<(), Fault>), JoinError>) {
        let task = ended.as_ref().map_or_else(JoinError::id, |(task, _)| *task);
        let Some((id, name)) = self.feeds_by_task.remove(&task) else { return };
        let (subject, mut slots) = (format!("feed {name:?}"), self.shared.slots());
        let halt = match ended {
            Ok((_, result)) => result.err(),
            // This is a bug. Only a restart fixes it, and the lease makes that safe.
            Err(crash) => {
                slots.is_stopping = true;
                Some(self.crash.insert(crashed(&subject, &crash)).clone())
            }
        };
        if let Some(halt) = &halt {
            self.last_halt = Some((halt.clone().with_context(subject), slots.is_stopping));
        }
        slots.ended(&id, halt);
    }
}

/// Runs the feed once few enough others are connecting.
async fn run_in_turn(dispatcher: Dispatcher, starting: Arc<Semaphore>) -> Result<(), Fault> {
    let (turn, handle) = (starting.acquire_owned().await, dispatcher.handle());
    let is_connecting = || {
        let status = handle.status();
        status.phase == Phase::Connecting && status.reason.is_none()
    };
    let connected = async {
        while is_connecting() {
            sleep(START_POLL).await;
        }
    };
    let mut run = Box::pin(dispatcher.run());
    tokio::select! {
        result = &mut run => return result,
        _ = timeout(START_TIME, connected) => drop(turn),
    }
    run.await
}

fn crashed(subject: &str, crash: &JoinError) -> Fault {
    Fault::fatal(format!("{subject} crashed: {crash}"))
        .with_fix("restart the program, and please report this bug")
}
