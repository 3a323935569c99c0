//! The rules of a lease, which lets one of several instances work.

use std::time::Duration;

use crate::{Fault, FaultClass, Uptime};

const SHORTEST_TTL: Duration = Duration::from_millis(100);
/// A standby asks at least this often, which bounds the gap after a clean stop.
const LONGEST_STANDBY_WAIT: Duration = Duration::from_millis(750);

/// Says when to acquire or renew a lease, and whether this instance may work.
///
/// The caller makes each request, such as to a [`Store`](crate::Store), and reports the answer.
/// A lease counts from when its request was sent, so a slow answer never extends it.
///
/// ```
/// use std::time::Duration;
/// use dispatcher_core::{LeaseKeeper, LeaseRequest, Ownership};
///
/// let second = Duration::from_secs;
/// let mut lease = LeaseKeeper::new(second(10));
/// assert_eq!(lease.due(second(0)), Some(LeaseRequest::Acquire));
///
/// // The request was sent at 0 s, and answered at 1 s.
/// lease.acquired(Ownership::Leased { epoch: 1 }, second(0), second(1));
/// assert!(lease.is_held(second(1)));
/// assert_eq!(lease.due(second(3)), Some(LeaseRequest::Renew));
///
/// // Without a renewal, work must stop before another instance can take over.
/// assert!(!lease.is_held(second(9)));
/// lease.renewed(second(9));
/// assert!(lease.is_held(second(10)));
/// ```
#[derive(Clone, Debug)]
pub struct LeaseKeeper {
    ttl: Duration,
    /// The store's last answer, unless a failure has put it in doubt.
    ownership: Option<Ownership>,
    /// When the last successful request was sent.
    granted_at: Uptime,
    due_at: Uptime,
}

/// What a [`LeaseKeeper`] needs from the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseRequest {
    /// Take the lease, unless another instance holds it.
    Acquire,
    /// Extend the lease.
    Renew,
}

/// The answer to [`Store::acquire`](crate::Store::acquire).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// The store has no leases, and this is its only user.
    Sole,
    /// This instance holds the lease.
    Leased {
        /// Higher than that of any earlier owner.
        epoch: i64,
    },
    /// Another instance holds the lease.
    Standby {
        /// That instance's name.
        owner: String,
    },
    /// An operator has paused the feed, so no instance gets the lease.
    Paused,
}

impl LeaseKeeper {
    /// For a lease that lasts `ttl` without a renewal, and 100 ms at least.
    pub fn new(ttl: Duration) -> Self {
        let ttl = ttl.max(SHORTEST_TTL);
        Self { ttl, ownership: None, granted_at: Uptime::ZERO, due_at: Uptime::ZERO }
    }

    /// The duration to ask for in each request.
    pub fn ttl(&self) -> Duration {
        self.ttl
    }

    /// The request to make now. It stays due until its answer is reported.
    pub fn due(&self, now: Uptime) -> Option<LeaseRequest> {
        (now >= self.due_at).then_some(match self.ownership {
            Some(Ownership::Sole | Ownership::Leased { .. }) => LeaseRequest::Renew,
            Some(Ownership::Standby { .. } | Ownership::Paused) | None => LeaseRequest::Acquire,
        })
    }

    /// When the next request is due. It is `Uptime::MAX` for a store that has no leases.
    pub fn due_at(&self) -> Uptime {
        self.due_at
    }

    /// Reports the answer to an `Acquire` that was sent at `sent_at`.
    pub fn acquired(&mut self, ownership: Ownership, sent_at: Uptime, now: Uptime) {
        self.due_at = match ownership {
            Ownership::Sole => Uptime::MAX,
            _ => now.saturating_add(self.standby_wait()),
        };
        self.ownership = Some(ownership);
        self.renewed(sent_at);
    }

    /// Reports the success of a `Renew` that was sent at `sent_at`.
    pub fn renewed(&mut self, sent_at: Uptime) {
        if self.epoch().is_some() {
            self.granted_at = sent_at;
            self.due_at = sent_at.saturating_add(self.ttl / 10 * 3);
        }
    }

    /// Reports a request that failed, or any write that got [`Fault::deposed`]. Only that fault
    /// ends the lease early.
    pub fn failed(&mut self, fault: &Fault, now: Uptime) {
        if fault.class() == FaultClass::Deposed || self.other_owner().is_some() || self.is_paused()
        {
            self.ownership = None;
        }
        if self.ownership != Some(Ownership::Sole) {
            self.due_at = now.saturating_add(self.standby_wait() / 4);
        }
    }

    /// Whether this instance may work.
    pub fn is_held(&self, now: Uptime) -> bool {
        now < self.ends_at()
    }

    /// When work must stop, unless a renewal succeeds. This is a tenth of the lease's duration
    /// before the store's own expiry, to allow for clocks that run at different rates.
    pub fn ends_at(&self) -> Uptime {
        match self.ownership {
            Some(Ownership::Sole) => Uptime::MAX,
            Some(Ownership::Leased { .. }) => self.granted_at.saturating_add(self.ttl / 10 * 9),
            Some(Ownership::Standby { .. } | Ownership::Paused) | None => Uptime::ZERO,
        }
    }

    /// The fencing token of this instance's lease. Send it with each write.
    pub fn epoch(&self) -> Option<i64> {
        match self.ownership {
            Some(Ownership::Leased { epoch }) => Some(epoch),
            _ => None,
        }
    }

    /// The instance that held the lease at the last answer, if it is another.
    pub fn other_owner(&self) -> Option<&str> {
        match &self.ownership {
            Some(Ownership::Standby { owner }) => Some(owner),
            _ => None,
        }
    }

    /// Whether the last answer was that the feed is paused.
    pub fn is_paused(&self) -> bool {
        self.ownership == Some(Ownership::Paused)
    }

    fn standby_wait(&self) -> Duration {
        (self.ttl / 8).min(LONGEST_STANDBY_WAIT)
    }
}
