//! What an operator can see of a checkpoint.

use bson::DateTime;
use dispatcher_core::{Fault, Halt, Report, ResumeState};

use crate::checkpoint::Stored;
use crate::location::Location;

/// A checkpoint at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Inspection {
    /// What a feed would load, or why it would refuse the document.
    pub state: Result<Option<ResumeState>, Fault>,
    /// Who holds a lease that has not ended.
    pub owner: Option<String>,
    /// When that lease ends unless it is renewed, by the server's clock.
    pub lease_expires_at: Option<DateTime>,
    /// When the position was last saved.
    pub updated_at: Option<DateTime>,
    /// Why the feed halted, unless it has started again since.
    pub halt: Option<Halt>,
    /// Whether an operator has paused the feed.
    pub is_paused: bool,
    /// What its owner last reported.
    pub report: Option<Report>,
    /// The server's clock.
    pub server_time: DateTime,
    /// How many records are in quarantine; 0 for a user who may not read them.
    pub quarantined: u64,
}

impl Inspection {
    /// All that the document alone tells.
    pub(crate) fn summary(stored: Option<&Stored>, location: &Location, now: DateTime) -> Self {
        let state = stored.map_or(Ok(None), Stored::state);
        let lease = stored.and_then(Stored::live_lease);
        let saved = stored.filter(|_| !matches!(state, Ok(None)));
        Self {
            state: state.map_err(|why| Fault::fatal(format!("{location} {}", why.cause))),
            owner: lease.map(|(owner, _)| owner.into()),
            lease_expires_at: lease.map(|(_, expiry)| expiry),
            updated_at: saved.and_then(|s| s.document.get_datetime("updatedAt").ok().copied()),
            halt: stored.and_then(Stored::halt),
            is_paused: stored.is_some_and(|stored| stored.control().is_paused),
            report: stored.and_then(Stored::report).filter(|_| lease.is_some()),
            server_time: now,
            quarantined: 0,
        }
    }
}
