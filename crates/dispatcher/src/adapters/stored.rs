//! What a feed's store holds, whichever store that is.

use dispatcher_config::format_time;
use dispatcher_core::bson::DateTime;
use dispatcher_core::{Fault, Halt, Report, ResumeState};
#[cfg(feature = "store-file")]
use dispatcher_store_file::FileStore;
#[cfg(feature = "store-mongo")]
use dispatcher_store_mongo::Inspection;

/// What a feed's store holds at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredCheckpoint {
    /// What the feed would load, or why it would refuse to.
    pub state: Result<Option<ResumeState>, Fault>,
    /// Who holds a lease that has not ended.
    pub owner: Option<String>,
    /// When that lease ends unless it is renewed.
    pub lease_expires_at: Option<DateTime>,
    /// When the position was last saved.
    pub updated_at: Option<DateTime>,
    /// Why the feed halted, unless it has started again since.
    pub halt: Option<Halt>,
    /// Whether an operator has paused the feed.
    pub is_paused: bool,
    /// What its owner last reported.
    pub report: Option<Report>,
    /// The store's own clock.
    pub now: DateTime,
    /// How many records are in quarantine.
    pub quarantined: u64,
}

impl StoredCheckpoint {
    /// The recorded halt, as an error to show.
    pub fn halt_fault(&self) -> Option<Fault> {
        let Halt { reason, fix, at, .. } = self.halt.as_ref()?;
        let fix = fix.as_deref().unwrap_or("remove the cause");
        let fault = Fault::fatal(format!("it halted at {}: {reason}", format_time(*at)));
        Some(
            fault.with_fix(format!("{fix}; then start the feed again, or run `dispatcherd retry`")),
        )
    }
}

#[cfg(feature = "store-file")]
impl StoredCheckpoint {
    pub(super) async fn of_file(store: &FileStore) -> Self {
        let (state, halt, now) = (store.inspect().await, store.halt().await, DateTime::now());
        Self {
            state,
            owner: None,
            lease_expires_at: None,
            updated_at: None,
            halt,
            is_paused: false,
            report: None,
            now,
            quarantined: 0,
        }
    }
}

#[cfg(feature = "store-mongo")]
impl From<Inspection> for StoredCheckpoint {
    fn from(seen: Inspection) -> Self {
        let Inspection { state, owner, lease_expires_at, updated_at, halt, quarantined, .. } = seen;
        Self {
            state,
            owner,
            lease_expires_at,
            updated_at,
            halt,
            is_paused: seen.is_paused,
            report: seen.report,
            now: seen.server_time,
            quarantined,
        }
    }
}
