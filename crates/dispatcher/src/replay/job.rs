//! Keeps the progress of a named replay beside the feed's checkpoint.
//!
//! A job is stored as a checkpoint of its own, so the store's lease keeps it from running twice.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dispatcher_core::{Fault, Ownership, Position, Progress, RecordRef, ResumeState, Store};
use serde::{Deserialize, Serialize};

use super::request::ReplayRequest;
use super::resumable::{Bookmark, with_token};
use crate::adapters::{AnyStore, StoredCheckpoint};
use crate::feed::Feed;
use crate::resend::{Counter, Counts};

const FORMAT: u32 = 1;
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What a replay found under its job's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobRun {
    /// Nothing, so it starts from the beginning.
    New,
    /// An unfinished job, which it continues.
    Continued,
    /// A finished job, so it sends nothing.
    AlreadyFinished,
}

/// The token of a job's stored position. docs/reference/formats.md describes it.
#[derive(Serialize, Deserialize)]
struct JobRecord {
    format: u32,
    request: String,
    /// Of all the runs together.
    counts: Counts,
    at: Bookmark,
}

/// A job as it was saved.
pub(super) struct SavedJob {
    /// Where [`Resumable`](super::resumable::Resumable) continues.
    pub(super) position: Position,
    pub(super) counts: Counts,
    pub(super) is_finished: bool,
}

/// The store of one job.
pub(super) struct Job {
    name: String,
    location: String,
    request: String,
    store: AnyStore,
    /// The counts of the runs before this one, once they are loaded.
    earlier: Option<Counts>,
    /// Counts this run. The dispatcher that it reads is made after its store.
    pub(super) counter: Arc<OnceLock<Counter>>,
}

impl JobRun {
    pub(super) fn of(saved: Option<&SavedJob>) -> Self {
        match saved {
            None => Self::New,
            Some(saved) if saved.is_finished => Self::AlreadyFinished,
            Some(_) => Self::Continued,
        }
    }
}

impl Job {
    /// `None` if the request names no job.
    pub(super) fn of(feed: &Feed, request: &ReplayRequest) -> Option<Self> {
        let name = request.job.clone()?;
        let config = feed.store.of_job(&name);
        Some(Self {
            name,
            location: config.location(),
            request: request.identity(),
            store: config.build(&feed.mongo, &feed.keys.collection, feed.publisher.destination()),
            earlier: None,
            counter: Arc::default(),
        })
    }

    /// Reads the job, and writes nothing. It fails if the job began with another request.
    pub(super) async fn inspect(&self) -> Result<Option<SavedJob>, Fault> {
        self.saved(self.store.inspect().await?)
    }

    /// Like [`inspect`](Self::inspect), once no process holds the job's lease. A killed process
    /// leaves its lease to run out, while a running process renews it, and is then reported.
    pub(super) async fn inspect_when_free(&self) -> Result<Option<SavedJob>, Fault> {
        let mut first_expiry = None;
        loop {
            let stored = self.store.inspect().await?;
            let lease = stored.owner.clone().zip(stored.lease_expires_at);
            let saved = self.saved(stored)?;
            let is_finished = saved.as_ref().is_some_and(|saved| saved.is_finished);
            let Some((owner, expiry)) = lease.filter(|_| !is_finished) else { return Ok(saved) };
            match first_expiry.replace(expiry) {
                None => tracing::warn!(
                    job = self.name,
                    owner,
                    "waiting to see whether the process that holds the job's lease is still running"
                ),
                Some(earlier) if earlier != expiry => return Err(self.running(&owner)),
                Some(_) => {}
            }
            tokio::time::sleep(LEASE_POLL_INTERVAL).await;
        }
    }

    fn saved(&self, stored: StoredCheckpoint) -> Result<Option<SavedJob>, Fault> {
        // The store's own fix would be for a feed's checkpoint.
        let state = stored.state.map_err(|refusal| {
            refusal.with_fix("use the config that the job began with, or give --job a new name")
        })?;
        state.as_ref().map(|state| self.read(state)).transpose()
    }

    fn read(&self, state: &ResumeState) -> Result<SavedJob, Fault> {
        let Self { name, location, .. } = self;
        let record = state.progress.position().and_then(|position| {
            let record: JobRecord = serde_json::from_str(position.as_token()?).ok()?;
            (record.format == FORMAT).then_some((position, record))
        });
        let Some((position, JobRecord { request, counts, at, .. })) = record else {
            return Err(Fault::fatal(format!("{location} is not a replay job of format {FORMAT}"))
                .with_fix("run the release that wrote it, or give --job a new name"));
        };
        if request != self.request {
            let flags = if request.is_empty() { "no selection and no target" } else { &request };
            return Err(Fault::config(format!(
                "the job {name:?} has another selection or target: it began with {flags}"
            ))
            .with_fix("repeat those flags to continue it, or give --job a new name"));
        }
        Ok(SavedJob { position: with_token(position, &at), counts, is_finished: at.finished })
    }

    fn running(&self, owner: &str) -> Fault {
        Fault::fatal(format!("the job {:?} is already running, in {owner}", self.name))
            .with_fix("wait until that process has finished, or stop it first")
    }
}

impl Store for Job {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        let mut state = self.store.load().await?;
        let mut counts = Counts::default();
        if let Some(state) = &mut state {
            // Another run may have come between the inspection and the lease.
            let saved = self.read(state)?;
            if saved.is_finished {
                let cause = format!("the job {:?} has finished in the meantime", self.name);
                return Err(Fault::fatal(cause).with_fix("run the command again to see its result"));
            }
            (state.progress, counts) = (Progress::Live(saved.position), saved.counts);
        }
        self.earlier.get_or_insert(counts);
        Ok(state)
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let Progress::Live(position) = &state.progress else {
            return Err(Fault::fatal("a replay job has no position to save"));
        };
        let own = self.counter.get().map(Counter::read).unwrap_or_default();
        let record = JobRecord {
            format: FORMAT,
            request: self.request.clone(),
            counts: self.earlier.unwrap_or_default().plus(own),
            at: Bookmark::of(position)?,
        };
        let mut state = state.clone();
        state.progress = Progress::Live(with_token(position, &record));
        self.store.save(&state).await
    }

    async fn acquire(&mut self, ttl: Duration) -> Result<Ownership, Fault> {
        match self.store.acquire(ttl).await? {
            Ownership::Standby { owner } => Err(self.running(&owner)),
            ownership => Ok(ownership),
        }
    }

    async fn renew(&mut self, ttl: Duration) -> Result<(), Fault> {
        self.store.renew(ttl).await
    }

    async fn release(&mut self) -> Result<(), Fault> {
        self.store.release().await
    }

    /// A replay only logs and counts the poison records that it passes over.
    async fn quarantine(&mut self, _: &RecordRef, _: &str) -> Result<(), Fault> {
        Ok(())
    }
}
