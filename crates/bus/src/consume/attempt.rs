//! Runs a handler once: within its time limit, and alone if it may have ended the process before.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit},
    time::{Instant, sleep},
};

use super::{crashes::Count, pipeline::Verdict, session::Session};
use crate::{EventKind, Failure, Message, slot::Slot};

/// The first crash on record may be another handler's. In the others, this one ran alone.
const MOST_CRASHES: u32 = 3;
/// How long the next suspect waits for a message to reach the failure queue.
const COPY_TIME: Duration = Duration::from_secs(10);

pub(super) enum Attempt {
    Returned(Verdict),
    TimedOut(Failure),
    /// It was not run.
    Refused(Failure, Box<Culprit>),
}

/// A message that keeps ending the process, on its way to the failure queue.
pub(super) struct Culprit {
    count: Count,
    running: OwnedRwLockReadGuard<()>,
}

/// `None` means that the session has ended, and the message will come again.
pub(super) async fn run(
    session: &Session,
    message: &mut Message,
    permit: OwnedSemaphorePermit,
    may_have_run: bool,
) -> Option<Attempt> {
    if let Some(counter) = session.crashes.as_ref().filter(|_| may_have_run)
        && let Some(count) = Box::pin(counter.read(message)).await
    {
        return Box::pin(run_counted(session, message, permit, count)).await;
    }
    let running = match &session.crashes {
        Some(_) => Some(session.until_ended(session.state.handlers.clone().read_owned()).await?),
        None => None,
    };
    let slot = Slot::new(permit, running);
    message.slot = Arc::downgrade(&slot);
    within_limit(session, message, &slot).await
}

async fn run_counted(
    session: &Session,
    message: &mut Message,
    permit: OwnedSemaphorePermit,
    mut count: Count,
) -> Option<Attempt> {
    let (handlers, crashes) = (&session.state.handlers, count.crashes);
    let (running, _alone) = if (1..MOST_CRASHES).contains(&crashes) {
        let text = "a process ended while it handled this message, which now runs \
            alone to find out whether it causes the crash";
        session.pipeline.warn(&session.copier.queue, message, text);
        (None, Some(session.until_ended(handlers.write()).await?))
    } else {
        let running = session.until_ended(handlers.clone().read_owned()).await?;
        if crashes >= MOST_CRASHES {
            return Some(refuse(message, Culprit { count, running }));
        }
        (Some(running), None)
    };
    count.begin_attempt().await;
    if session.has_ended() {
        return None;
    }
    let may_give_slot_back = running.is_some();
    let slot = Slot::new(permit, running);
    if may_give_slot_back {
        message.slot = Arc::downgrade(&slot);
    }
    let attempt = within_limit(session, message, &slot).await;
    count.end_attempt().await;
    attempt
}

fn refuse(message: &mut Message, mut culprit: Culprit) -> Attempt {
    let crashes = culprit.count.crashes;
    culprit.count.expire();
    message.attempt = message.attempt.saturating_add(crashes - 1);
    let failure = Failure::permanent(format!(
        "the process ended {crashes} times while it handled this message, as it does at a stack \
         overflow or when it runs out of memory"
    ));
    Attempt::Refused(failure.reported_as(EventKind::UnhandledError), Box::new(culprit))
}

/// `None` means that the broker has taken the message back.
pub(super) async fn within_limit(
    session: &Session,
    message: &Message,
    slot: &Slot,
) -> Option<Attempt> {
    let (pipeline, limit) = (&session.pipeline, session.handler_timeout);
    let (queue, started) = (&session.copier.queue, Instant::now());
    let attempt = tokio::select! {
        biased;
        verdict = pipeline.attempt(queue, message) => Some(Attempt::Returned(verdict)),
        // The message is delivered again, and this run must neither overlap that one nor keep a slot.
        _ = session.liveness.ended(), if !session.topology.no_ack => {
            let text = "a handler is cancelled because its connection has ended; \
                the broker will deliver its message again";
            pipeline.warn(queue, message, text);
            None
        }
        () = slot.expired(limit) => Some(Attempt::TimedOut(Failure::timed_out(limit))),
    };
    session.metrics.handler_time.record(started.elapsed());
    attempt
}

impl Culprit {
    /// A crash between the message's copy and its ack would leave two copies in the failure queue.
    /// So no other suspect runs during `moving`, unless that takes long.
    pub(super) async fn remove<T>(self, moving: impl Future<Output = T>) -> T {
        let Self { count: _count, running } = self;
        let mut moving = std::pin::pin!(moving);
        tokio::select! {
            moved = &mut moving => return moved,
            () = sleep(COPY_TIME) => drop(running),
        }
        moving.await
    }
}
