//! What a source can prove about the commits that a feed has missed.

use std::time::Duration;

use uuid::Uuid;

use crate::{DocumentId, Position};

/// Commits of this age or less are sent without asking the operator.
pub const RECENT: Duration = Duration::from_secs(3600);

/// The point from which a feed has missed the live history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// Everything before this was delivered.
    pub position: Position,
    /// The last delivered commit's token, which finds that commit for an older checkpoint.
    pub last_token: Option<Uuid>,
}

/// The answer to [`Source::survey`](crate::Source::survey).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// The present position.
    pub now: Position,
    /// What is stored. It is read for a new feed, and with [`Coverage::Unordered`].
    pub stored: Stored,
    /// Which replay covers the gap, if there is one.
    pub coverage: Coverage,
}

/// The stored documents that a feed would skip if it began at the current position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stored {
    /// Nothing.
    Nothing,
    /// Only commits no older than [`RECENT`], which the feed replays without asking the operator.
    Recent,
    /// At least one commit that is older than [`RECENT`], or has no time.
    Older,
}

/// Which replay is sure to send all that a feed has missed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// A replay of the window by time.
    Window,
    /// A replay of that window, and of all that is stored after this delivered commit.
    After(DocumentId),
    /// A replay of everything, since nothing was stored at the lost position.
    Everything,
    /// Only a replay of everything, since the missed commits cannot be told from the rest. The text
    /// gives the reason.
    Unordered(String),
    /// No replay, since the collection may not be the one that the position belongs to. The text
    /// gives the reason.
    Unidentified(String),
}

impl Gap {
    /// The gap that begins at `position`.
    pub fn new(position: Position, last_token: Option<Uuid>) -> Self {
        Self { position, last_token }
    }
}

impl Survey {
    /// A source that has stored nothing, and whose replay of a window is complete.
    pub fn new(now: Position) -> Self {
        Self { now, stored: Stored::Nothing, coverage: Coverage::Window }
    }
}
