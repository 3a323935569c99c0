//! Whether the oldest record has waited too long for the broker, and why.

use std::time::Duration;

use super::link::{Link, PUBLISHER_FAILED, refusal};
use super::scheduler::Scheduler;
use crate::{Fault, Uptime};

/// A feed has stalled when its oldest record has been on offer to the broker for this long, and
/// has made no progress.
const STALL_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stall {
    /// A message on the present link has had no answer.
    Silence,
    /// The broker answers, and does not take the message or has no queue for it.
    Refusal(Fault),
    /// The time went on an earlier link, which this fault ended.
    LostLink(Fault),
    /// The record waits for the store.
    Delay,
}

impl Stall {
    pub(super) fn find(scheduler: &Scheduler, link: &Link, now: Uptime) -> Option<Self> {
        let is_silent = scheduler.oldest_sent_at().is_some_and(|sent| now >= sent + STALL_TIME);
        // Unlike a full queue, a missing binding does not fix itself, so it is reported at once.
        if let Some(fault) = scheduler.held_back().filter(|_| !is_silent) {
            return Some(Self::Refusal(fault.clone()));
        }
        let since = scheduler.waiting_since().filter(|since| now >= *since + STALL_TIME)?;
        Some(if is_silent {
            Self::Silence
        } else if let Some(fault) = link.refusal() {
            Self::Refusal(fault.clone())
        } else if scheduler.is_oldest_refused() {
            Self::Refusal(refusal())
        } else if let Some(fault) = link.loss_since(since) {
            Self::LostLink(fault.clone())
        } else {
            Self::Delay
        })
    }

    /// When time alone can change what [`find`](Self::find) says.
    pub(super) fn deadlines(scheduler: &Scheduler) -> [Option<Uptime>; 2] {
        [scheduler.waiting_since(), scheduler.oldest_sent_at()]
            .map(|since| Some(since? + STALL_TIME))
    }

    pub(super) fn into_fault(self) -> Fault {
        match self {
            Self::Silence => Fault::transient("the broker has stopped confirming messages")
                .with_fix(
                    "check the broker for a memory or disk alarm, or a quorum queue or a stream \
                     without a majority; nothing is lost meanwhile",
                )
                .with_summary(
                    "the broker has stopped confirming messages; look for a memory or disk alarm",
                ),
            Self::Refusal(fault) => fault,
            Self::LostLink(fault) => fault.or_summary(PUBLISHER_FAILED),
            Self::Delay => Fault::transient(format!(
                "a record is taking over {} s to be delivered or quarantined",
                STALL_TIME.as_secs()
            ))
            .with_fix("look for slow writes to the checkpoint's store")
            .with_summary("a record is slow to settle"),
        }
    }
}
