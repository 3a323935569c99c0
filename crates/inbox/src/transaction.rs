//! The transaction that an effect is given, and how one attempt at it fails.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use mongodb::error::{Error as DriverError, TRANSIENT_TRANSACTION_ERROR};
use mongodb::{ClientSession, Database};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::Instant;

use crate::{EffectError, Error, TransactionCollection};

/// An open transaction, for an effect to use. An operation is part of the transaction only if it is
/// given [`Self::session`].
pub struct Transaction {
    session: OwnedMutexGuard<ClientSession>,
    database: Database,
}

impl Transaction {
    /// The session to pass to each of the driver's calls. The inbox commits or aborts it.
    ///
    /// The driver accepts it only with collections of its own client, which `session().client()`
    /// returns.
    pub fn session(&mut self) -> &mut ClientSession {
        &mut self.session
    }

    /// A collection of the inbox's database, whose operations compile only with a session.
    pub fn collection<T: Send + Sync>(&self, name: &str) -> TransactionCollection<T> {
        TransactionCollection(self.database.collection(name))
    }

    #[cfg(feature = "bus")]
    pub(crate) fn into_handle(self) -> TransactionHandle {
        let session = Arc::downgrade(OwnedMutexGuard::mutex(&self.session));
        TransactionHandle::new(session, self.database, EffectTimer::default())
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("database", &self.database.name()).finish()
    }
}

/// Lets the inbox and the effect use one attempt's session in turn.
#[derive(Clone)]
pub(crate) struct TransactionHandle {
    session: Weak<Mutex<ClientSession>>,
    database: Database,
    effect_timer: EffectTimer,
}

impl TransactionHandle {
    pub(crate) fn new(
        session: Weak<Mutex<ClientSession>>,
        database: Database,
        effect_timer: EffectTimer,
    ) -> Self {
        Self { session, database, effect_timer }
    }

    /// Awaits the caller's own code, and times it.
    pub(crate) async fn run_effect<T>(
        &self,
        effect: impl Future<Output = Result<T, EffectError>>,
    ) -> Result<T, Failure> {
        let _run = EffectRun { timer: &self.effect_timer, started: Instant::now() };
        effect.await.map_err(Failure::of_effect)
    }

    /// Fails if the attempt has ended, or its transaction is being held.
    pub(crate) fn open(&self) -> Result<Transaction, Failure> {
        let session = self.session.upgrade().and_then(|session| session.try_lock_owned().ok());
        let kept =
            || Failure::Final(Error::effect("it kept its transaction after it had returned"));
        Ok(Transaction { session: session.ok_or_else(kept)?, database: self.database.clone() })
    }
}

/// The longest run of one call's effect, in milliseconds. It shows where the call's time went.
#[derive(Clone, Default)]
pub(crate) struct EffectTimer(Arc<AtomicU64>);

impl EffectTimer {
    pub(crate) fn longest(&self) -> Duration {
        Duration::from_millis(self.0.load(Relaxed))
    }
}

/// Records its time when it is dropped, so that a run that is cancelled counts too.
struct EffectRun<'a> {
    timer: &'a EffectTimer,
    started: Instant,
}

impl Drop for EffectRun<'_> {
    fn drop(&mut self) {
        self.timer.0.fetch_max(self.started.elapsed().as_millis() as u64, Relaxed);
    }
}

/// Why one attempt ended early.
pub(crate) enum Failure {
    /// The transaction is run again if the error is labelled transient.
    Driver(DriverError),
    Final(Error),
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl Failure {
    fn of_effect(EffectError(error): EffectError) -> Self {
        let first: &dyn std::error::Error = &*error;
        let transient = std::iter::successors(Some(first), |error| error.source())
            .filter_map(|error| error.downcast_ref::<DriverError>())
            .find(|error| error.contains_label(TRANSIENT_TRANSACTION_ERROR));
        match transient {
            Some(transient) => Self::Driver(transient.clone()),
            None => Self::Final(Error::effect(error)),
        }
    }
}
