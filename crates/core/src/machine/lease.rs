//! Whether this instance may publish.

use std::time::Duration;

use super::Uptime;

#[derive(Clone, Copy, Debug)]
pub(super) enum Lease {
    /// The store has no leases.
    Sole,
    /// The server starts the lease when the request reaches it, so counting from when it was sent
    /// errs on the safe side.
    Timed { epoch: i64, ttl: Duration, asked_at: Uptime },
}

impl Lease {
    pub(super) fn renewed(&mut self, at: Uptime) {
        if let Self::Timed { asked_at, .. } = self {
            *asked_at = at;
        }
    }

    /// A tenth early, for clocks that run at different rates.
    pub(super) fn ends_at(self) -> Uptime {
        self.after_tenths(9)
    }

    pub(super) fn renew_at(self) -> Uptime {
        self.after_tenths(3)
    }

    fn after_tenths(self, tenths: u32) -> Uptime {
        match self {
            Self::Sole => Uptime::MAX,
            Self::Timed { ttl, asked_at, .. } => asked_at.saturating_add(ttl / 10 * tenths),
        }
    }
}
