//! The connections that the publishers of one config share.
//!
//! A connection serves one feed at a time, and changes hands only when all of its messages have had
//! their answers. So a feed's order holds, and a feed that stalls or breaks a connection does that
//! to no other feed's messages.

use std::{
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use dispatcher_amqp_link::{Connector, Link, Liveness};
use dispatcher_core::Fault;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};

use crate::{fault, session::Session};

/// With fewer members, each keeps a connection of its own.
const LEAST_SHARING: usize = 16;
/// Connections of every kind, until their sockets are closed.
const MOST_CONNECTIONS: u16 = 256;
/// The rest of [`MOST_CONNECTIONS`] is for the connections that are a member's own, that verify an
/// exchange, or that are closing.
const MOST_PUBLISHING: usize = 200;
const MOST_OPENING: usize = 8;
const MOST_VERIFYING: usize = 8;
const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(15);
/// How long a failure to connect is given to all who ask, before the broker is tried again.
const FAILURE_CACHE_TIME: Duration = Duration::from_millis(500);
/// How long an unused connection stays open.
const SPARE_TIME: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SHARED_NAME: &str = "dispatcherd (shared)";
const MONITOR_NAME: &str = "dispatcherd (monitor)";

pub(crate) struct Pool {
    connector: Connector,
    state: Mutex<State>,
    publishing: Arc<Semaphore>,
    verifying: Arc<Semaphore>,
    opening: Arc<Semaphore>,
    opening_monitor: tokio::sync::Mutex<()>,
    returned: Notify,
}

#[derive(Default)]
struct State {
    members: usize,
    /// Each with the time of its return. The newest is last and is taken first, so that the
    /// connections which are not needed grow old.
    spares: Vec<(Session, Instant)>,
    /// Shows idle members that the broker is there. Nothing is sent on it, so no feed can end it.
    monitor: Option<Arc<Link>>,
    last_failure: Option<(Fault, Instant)>,
    sweeper: Option<JoinHandle<()>>,
}

/// Counts a publisher from its first attempt to connect. The last to leave closes the connections.
pub(crate) struct Member(Arc<Pool>);

/// The right to do one of the things that only so many may do at a time.
pub(crate) type Turn = OwnedSemaphorePermit;

impl Pool {
    pub(crate) fn new(connector: Connector) -> Arc<Self> {
        Arc::new(Self {
            connector: connector.max_connections(MOST_CONNECTIONS),
            state: Mutex::default(),
            publishing: Arc::new(Semaphore::new(MOST_PUBLISHING)),
            verifying: Arc::new(Semaphore::new(MOST_VERIFYING)),
            opening: Arc::new(Semaphore::new(MOST_OPENING)),
            opening_monitor: tokio::sync::Mutex::new(()),
            returned: Notify::new(),
        })
    }

    /// Whatever it opens counts towards the pool's limit.
    pub(crate) fn connector(&self) -> &Connector {
        &self.connector
    }

    pub(crate) fn join(self: &Arc<Self>) -> Member {
        self.state().members += 1;
        Member(self.clone())
    }

    /// Whether a member that connects now should share connections.
    pub(crate) fn is_shared(&self) -> bool {
        self.state().members >= LEAST_SHARING
    }

    /// Ends when the broker is lost. One member at a time tries to connect, on behalf of all.
    pub(crate) async fn monitor(&self) -> Result<Liveness, Fault> {
        let _only_one = self.opening_monitor.lock().await;
        let known = self.state().monitor.as_ref().map(|link| link.liveness().clone());
        if let Some(liveness) = known.filter(|liveness| liveness.failure().is_none()) {
            return Ok(liveness);
        }
        // They may have been lost too, and not know it yet.
        self.state().spares.clear();
        let open = async { self.connector.open(MONITOR_NAME).await.map_err(fault::transient) };
        let link = self.unless_just_failed(open).await?;
        let liveness = link.liveness().clone();
        self.state().monitor = Some(Arc::new(link));
        Ok(liveness)
    }

    /// Turns are given in the order of asking.
    pub(crate) async fn turn_to_publish(&self) -> Result<Turn, Fault> {
        timeout(LONGEST_WAIT_FOR_TURN, turn(&self.publishing)).await.unwrap_or_else(|_| {
            Err(Fault::transient(format!(
                "none of the {MOST_PUBLISHING} shared connections to the broker became free in \
                 {LONGEST_WAIT_FOR_TURN:?}"
            ))
            .with_fix(
                "check the broker for a memory or disk alarm, and look for feeds whose messages \
                 get no confirms",
            )
            .with_summary("other feeds hold all connections to the broker"))
        })
    }

    /// Whether a member that wants to publish has to wait.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.publishing.available_permits() == 0
    }

    pub(crate) async fn turn_to_verify(&self) -> Result<Turn, Fault> {
        turn(&self.verifying).await
    }

    pub(crate) async fn turn_to_open(&self) -> Result<Turn, Fault> {
        turn(&self.opening).await
    }

    /// A spare connection, or else a new one. The caller has a turn to publish or to verify.
    pub(crate) async fn take(&self) -> Result<Session, Fault> {
        match self.take_spare() {
            Some(session) => Ok(session),
            // Boxed, so that this rare step does not swell every call's future.
            None => Box::pin(self.open_or_await_spare()).await,
        }
    }

    /// Takes back a connection whose messages have all had their answers.
    pub(crate) fn give_back(self: &Arc<Self>, session: Session) {
        if !is_worth_keeping(&session) {
            return;
        }
        let mut state = self.state();
        state.spares.push((session, Instant::now()));
        if state.sweeper.as_ref().is_none_or(JoinHandle::is_finished) {
            state.sweeper = Some(tokio::spawn(sweep(Arc::downgrade(self))));
        }
        self.returned.notify_one();
    }

    /// On RabbitMQ 3.10, a channel can refuse messages for one queue for as long as it lives.
    pub(crate) fn close_refusing_spares(&self) {
        self.state().spares.retain(|(session, _)| !session.has_refused());
    }

    fn take_spare(&self) -> Option<Session> {
        let mut state = self.state();
        std::iter::from_fn(|| state.spares.pop()).map(|spare| spare.0).find(Session::is_alive)
    }

    async fn open_or_await_spare(&self) -> Result<Session, Fault> {
        let mut turn = pin!(self.turn_to_open());
        let _turn = loop {
            tokio::select! {
                biased;
                turn = &mut turn => break turn?,
                () = self.returned.notified() => {}
            }
            if let Some(session) = self.take_spare() {
                return Ok(session);
            }
        };
        match self.take_spare() {
            Some(session) => Ok(session),
            None => self.unless_just_failed(Session::open(&self.connector, SHARED_NAME)).await,
        }
    }

    async fn unless_just_failed<T>(
        &self,
        open: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        if let Some((fault, at)) = &self.state().last_failure
            && at.elapsed() < FAILURE_CACHE_TIME
        {
            return Err(fault.clone());
        }
        let result = open.await;
        self.state().last_failure = result.as_ref().err().map(|it| (it.clone(), Instant::now()));
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Member {
    /// As dropping it, except that the last member waits for the connections to close.
    pub(crate) async fn leave(self) {
        let pool = self.0.clone();
        let mut links: Vec<_> = {
            let state = pool.state();
            let spares = state.spares.iter().map(|(session, _)| session.link());
            let all = spares.chain(&state.monitor).cloned();
            if state.members == 1 { all.collect() } else { Vec::new() }
        };
        drop(self);
        // Another member may have joined on another thread, in which case they stay in use.
        links.retain(|link| Arc::strong_count(link) == 1);
        let closing = links.into_iter().map(|link| async move { link.close().await });
        let mut closing: JoinSet<()> = closing.collect();
        while closing.join_next().await.is_some() {}
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.members -= 1;
        if state.members == 0 {
            *state = State::default();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.sweeper.iter().for_each(JoinHandle::abort);
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.connector.fmt(f)
    }
}

async fn turn(turns: &Arc<Semaphore>) -> Result<Turn, Fault> {
    let turn = turns.clone().acquire_owned().await;
    turn.map_err(|_| Fault::transient("the pool of connections to the broker is closed"))
}

fn is_worth_keeping(session: &Session) -> bool {
    session.is_alive() && !session.publishing.is_due_for_replacement()
}

/// Closes the spare connections that are not needed. The newest stays, for the next message.
async fn sweep(pool: Weak<Pool>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let spares = &mut pool.state().spares;
        spares.retain(|(session, _)| is_worth_keeping(session));
        let old = spares.partition_point(|(_, since)| since.elapsed() >= SPARE_TIME);
        spares.drain(..old.min(spares.len().saturating_sub(1)));
    }
}
