//! A feed's place among the feeds that take turns to hold large records.

use crate::{Progress, Uptime};

#[derive(Debug)]
pub(super) enum Turn {
    /// The feed's reads fit its allowance.
    Unneeded,
    /// A read of this many bytes did not fit, and was dropped.
    Waiting { bytes: usize, since: Uptime },
    /// No read is dropped until the source has moved on from `from`, so each turn makes progress.
    Granted { reserved: usize, from: Box<Progress> },
}

impl Turn {
    pub(super) fn waiting_since(&self) -> Option<Uptime> {
        match self {
            Self::Waiting { since, .. } => Some(*since),
            _ => None,
        }
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        match self {
            Self::Granted { reserved, .. } => *reserved,
            _ => 0,
        }
    }
}
