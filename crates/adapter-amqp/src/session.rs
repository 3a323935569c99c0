//! A connection for publishing, and the way from its confirms back to the feed.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use dispatcher_amqp_link::{Confirm, Connector, Link, PublishLink};
use dispatcher_core::{Fault, Outcome, Tag};
use tokio::sync::Notify;

use crate::fault;

/// A connection in confirm mode, which one feed uses at a time.
pub(crate) struct Session {
    pub(crate) publishing: PublishLink<Receipt>,
    has_refused: Arc<AtomicBool>,
}

/// Each message says where its outcome goes, so none can reach the connection's next user.
pub(crate) struct Receipt {
    pub(crate) tag: Tag,
    pub(crate) answers: Arc<Answers>,
}

/// Outcomes that have not been collected: at most one for each message in flight.
#[derive(Default)]
pub(crate) struct Answers {
    outcomes: Mutex<Vec<(Tag, Outcome)>>,
    arrived: Notify,
}

impl Session {
    pub(crate) async fn open(connector: &Connector, name: &str) -> Result<Self, Fault> {
        let has_refused = Arc::new(AtomicBool::new(false));
        let flag = has_refused.clone();
        let report = move |Receipt { tag, answers }, confirm| {
            if confirm == Confirm::Refused {
                flag.store(true, Ordering::Relaxed);
            }
            answers.push(tag, confirm);
        };
        let publishing = PublishLink::open(connector, name, report).await;
        Ok(Self { publishing: publishing.map_err(fault::transient)?, has_refused })
    }

    pub(crate) fn link(&self) -> &Arc<Link> {
        self.publishing.link()
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.link().liveness().failure().is_none()
    }

    /// Whether the broker has ever refused a message on it.
    pub(crate) fn has_refused(&self) -> bool {
        self.has_refused.load(Ordering::Relaxed)
    }
}

impl Answers {
    pub(crate) fn take(&self) -> Vec<(Tag, Outcome)> {
        std::mem::take(&mut *self.outcomes())
    }

    /// Waits for an outcome, and may return early. It is cancel-safe.
    pub(crate) async fn arrived(&self) {
        self.arrived.notified().await;
    }

    fn outcomes(&self) -> MutexGuard<'_, Vec<(Tag, Outcome)>> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, tag: Tag, confirm: Confirm) {
        let outcome = match confirm {
            Confirm::Taken => Outcome::Confirmed,
            Confirm::Refused => Outcome::Refused,
            Confirm::Unroutable => Outcome::Unroutable,
        };
        let mut outcomes = self.outcomes();
        outcomes.push((tag, outcome));
        if outcomes.len() == 1 {
            self.arrived.notify_one();
        }
    }
}
