//! One stretch as the active replica.
//!
//! Losing the lease, the changes or the replies ends it. The next term begins from the registry and
//! sends full results, so nothing that was missed has to be remembered.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_amqp_link::Link;
use dispatcher_core::{Fault, Phase};
use dispatcher_query::engine::Engine;
use dispatcher_query::reply;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::board::Board;
use super::changes::Changes;
use super::feeds::Feeds;
use super::installation::{self, State};
use super::intake::{self, Intake};
use super::lease::Lease;
use super::outbox::Outbox;
use super::registrar::Registrar;
use super::registry::Records;
use super::{Setup, reader};
use crate::amqp::{self, fault};

/// A feed may take 9 s to stop.
const WIND_DOWN: Duration = Duration::from_millis(9500);

pub(super) struct Term {
    pub(super) setup: Arc<Setup>,
    pub(super) board: Arc<Board>,
    pub(super) records: Records,
    pub(super) changes: Changes,
    pub(super) feeds: Feeds,
    pub(super) outbox: Outbox,
    pub(super) max_result_size: usize,
}

/// Gives the fault that ended the term, or `None` after a stop. `max_message_size` is the broker's,
/// once it has refused a reply for its size.
pub(super) async fn run(
    setup: &Arc<Setup>,
    lease: &mut Lease,
    max_message_size: &mut usize,
) -> Option<Fault> {
    let term = match setup.handle.unless_stopped(begin(setup, lease, *max_message_size)).await {
        Some(Ok(term)) => Arc::new(term),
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
            Err(fault) = work(&term) => fault,
        }
    };
    let fault = setup.handle.unless_stopped(work).await;
    setup.handle.enter(Phase::Connecting, fault.clone());
    *max_message_size = term.outbox.size_limit().unwrap_or(*max_message_size);
    let hand_over = async {
        let used = term.board.ask(|engine, _| {
            engine.sequences().map(|(name, last)| (name.to_owned(), last)).collect::<Vec<_>>()
        });
        // After a failure the sequences jump, as they do after a crash.
        let _ = term.records.return_unused(&used).await;
        lease.release().await;
    };
    let wind_down = async {
        tokio::join!(hand_over, term.feeds.stop_all(), term.changes.close(), term.outbox.close())
    };
    let _ = timeout(WIND_DOWN, wind_down).await;
    fault
}

/// The broker comes first, so that a replica which cannot reach it leaves the lease to another.
async fn begin(
    setup: &Arc<Setup>,
    lease: &mut Lease,
    max_message_size: usize,
) -> Result<Term, Fault> {
    setup.mongo.deployment().await?;
    let link = setup.broker.open("queryd changes").await.map_err(fault)?;
    let state = installation::check(setup).await?;
    declare_exchanges(&link, setup).await?;
    let max_result_size =
        setup.policy.limits.max_result_size.min(max_message_size.saturating_sub(reply::OVERHEAD));
    let board = Arc::new(Board::new(Engine::new(max_result_size.saturating_add(reply::OVERHEAD))));
    let outbox = Outbox::open(setup, &board).await?;
    let epoch = tokio::select! {
        biased;
        error = link.liveness().ended() => return Err(fault(error)),
        epoch = stand_by(setup, lease, state) => epoch?,
    };
    Ok(Term {
        records: Records::new(setup, epoch),
        changes: Changes::new(link, setup),
        feeds: Feeds::new(setup, &board),
        setup: setup.clone(),
        board,
        outbox,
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

async fn declare_exchanges(link: &Link, setup: &Setup) -> Result<(), Fault> {
    let topology = &setup.topology;
    amqp::declare_exchange(link, &topology.changes_exchange, "topic").await?;
    amqp::declare_exchange(link, &topology.register_exchange, "fanout").await?;
    amqp::declare_exchange(link, &topology.remove_exchange, "fanout").await
}

async fn work(term: &Arc<Term>) -> Result<Infallible, Fault> {
    installation::claim(&term.setup).await?;
    term.board.ask(|engine, _| engine.hold_shared());
    let changes = term.changes.subscribe().await?;
    let requests = async {
        let intake = Intake::listen(&term.setup).await?;
        let registrar = Mutex::new(Registrar::load(term).await?);
        term.setup.handle.enter(Phase::Live, None);
        tracing::info!(queries = term.setup.handle.status().queries, "serving queries");
        tokio::select! {
            end = intake::serve(intake, term, &registrar) => end,
            end = Registrar::keep_up(&registrar) => end,
        }
    };
    tokio::select! {
        end = requests => end,
        end = Changes::follow(changes, term) => end,
        end = term.outbox.send_replies(term) => end,
        never = reader::run_queries(term) => match never {},
    }
}
