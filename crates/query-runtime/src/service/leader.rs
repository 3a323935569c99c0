//! Waits for the lease, serves queries while it is held, and starts again after a fault.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::{Fault, FaultClass, Phase};
use dispatcher_io::Reconnect;
use dispatcher_query::engine::Engine;
use dispatcher_query::reply;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::engine::SharedEngine;
use super::feeds::Feeds;
use super::fenced::FencedRegistry;
use super::installation::{self, State};
use super::lease::Lease;
use super::registrar::Registrar;
use super::replies::Replies;
use super::session::LeaderSession;
use super::setup::Setup;
use super::{lookups, maintenance, requests, runs};
use crate::amqp;

/// A feed may take 9 s to stop.
const STOP_TIME: Duration = Duration::from_millis(9500);

pub(super) async fn serve(setup: &Arc<Setup>) -> Result<(), Fault> {
    setup.topology.check()?;
    setup.registry.check()?;
    let (mut lease, mut reconnect) = (Lease::new(setup), Reconnect::default());
    let mut max_message_size = usize::MAX;
    while let Some(fault) = run(setup, &mut lease, &mut max_message_size).await {
        if fault.class() == FaultClass::Fatal {
            return Err(fault);
        }
        setup.handle.warn(&fault);
        setup.handle.enter(Phase::Connecting, Some(fault));
        if setup.handle.unless_stopped(reconnect.wait()).await.is_none() {
            break;
        }
    }
    Ok(())
}

/// Gives the fault that ended the session, or `None` after a stop. `max_message_size` is the broker's,
/// if the last session ended over the size of a reply.
async fn run(setup: &Arc<Setup>, lease: &mut Lease, max_message_size: &mut usize) -> Option<Fault> {
    let session = match setup.handle.unless_stopped(begin(setup, lease, *max_message_size)).await {
        Some(Ok(session)) => Arc::new(session),
        Some(Err(fault)) => return Some(fault),
        None => {
            // The lease may have been granted just now.
            let _ = timeout(Duration::from_secs(1), lease.release()).await;
            return None;
        }
    };
    let work = async {
        tokio::select! {
            biased;
            fault = lease.keep() => fault,
            Err(fault) = work(&session) => fault,
        }
    };
    let fault = setup.handle.unless_stopped(work).await;
    setup.handle.enter(Phase::Connecting, fault.clone());
    // Any other ending may be a restart of the broker that raised the limit.
    *max_message_size = session.replies.size_limit().unwrap_or(usize::MAX);
    let hand_over = async {
        let used = session.engine.inspect(|engine, _| engine.sequences());
        // After a failure the sequences jump, as they do after a crash.
        let _ = session.registry.return_unused(&used).await;
        lease.release().await;
    };
    let LeaderSession { feeds, link, replies, .. } = &*session;
    let stop = async {
        tokio::join!(hand_over, feeds.stop_all(), link.close(), replies.publisher.close())
    };
    let _ = timeout(STOP_TIME, stop).await;
    fault
}

/// The broker comes first, so that an instance which cannot reach it leaves the lease to another.
async fn begin(
    setup: &Arc<Setup>,
    lease: &mut Lease,
    max_message_size: usize,
) -> Result<LeaderSession, Fault> {
    setup.mongo.deployment().await?;
    let link = setup.broker.open("queryd changes").await?;
    let state = installation::check(setup).await?;
    if !setup.has_own_feed {
        amqp::declare_exchange(&link, &setup.topology.changes_exchange, "topic").await?;
    }
    amqp::declare_exchange(&link, &setup.topology.register_exchange, "fanout").await?;
    amqp::declare_exchange(&link, &setup.topology.remove_exchange, "fanout").await?;
    let max_result_size =
        setup.policy.limits.max_result_size.min(max_message_size.saturating_sub(reply::OVERHEAD));
    let max_reply_size = max_result_size.saturating_add(reply::OVERHEAD);
    let engine = Engine::new(max_reply_size, setup.policy.limits.max_total_result_size);
    let engine = Arc::new(SharedEngine::new(engine));
    let replies = Replies::open(setup, &engine).await?;
    let epoch = tokio::select! {
        biased;
        error = link.liveness().ended() => return Err(error.into()),
        epoch = stand_by(setup, lease, state) => epoch?,
    };
    Ok(LeaderSession {
        registry: FencedRegistry {
            mongo: setup.mongo.clone(),
            registry: setup.registry.clone(),
            epoch,
        },
        link: Arc::new(link),
        feeds: Feeds::new(setup, &engine),
        setup: setup.clone(),
        engine,
        replies,
        max_result_size,
    })
}

/// Waits for the lease. Until the registry is known to be this broker's, it keeps checking.
async fn stand_by(setup: &Setup, lease: &mut Lease, mut state: State) -> Result<i64, Fault> {
    loop {
        let limit = if state == State::Confirmed { Duration::MAX } else { 2 * setup.lease_ttl };
        if let Some(epoch) = lease.acquire(limit).await? {
            return Ok(epoch);
        }
        state = match (state, installation::check(setup).await?) {
            // A leader on this broker would have declared the markers by now.
            (State::Unmarked, State::Unmarked) => return Err(installation::other_broker(setup)),
            (_, now) => now,
        };
    }
}

async fn work(session: &Arc<LeaderSession>) -> Result<Infallible, Fault> {
    installation::claim(&session.setup).await?;
    session.engine.inspect(|engine, _| engine.hold_shared());
    let changes = session.subscribe().await?;
    let serve_requests = async {
        let link = requests::listen(&session.setup).await?;
        let registrar = Mutex::new(Registrar::load(session).await?);
        session.setup.handle.enter(Phase::Live, None);
        session.setup.handle.state().publisher = Arc::downgrade(&session.replies.publisher);
        session.setup.handle.state().engine = Arc::downgrade(&session.engine);
        tracing::info!(queries = session.setup.handle.status().queries, "serving queries");
        tokio::select! {
            end = requests::serve(link, session, &registrar) => end,
            end = maintenance::expire(session, &registrar) => end,
            end = maintenance::answer_commands(session, &registrar) => end,
        }
    };
    tokio::select! {
        end = serve_requests => end,
        end = session.follow(changes) => end,
        end = session.replies.run(&session.registry) => end,
        end = runs::run_queries(session) => end,
        end = lookups::look_up(session) => end,
    }
}
