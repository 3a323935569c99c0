//! Runs work in a transaction until it commits, or fails for a reason of its own.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dispatcher_core::Backoff;
use dispatcher_mongo_link::{LinkError, error_code};
use mongodb::error::{
    Error as DriverError, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT,
};
use mongodb::options::{ReadConcern, ReadPreference, WriteConcern};
use mongodb::{ClientSession, Database};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::access::Access;
use crate::{EffectError, Error, ErrorKind, TransactionCollection};

const NO_SUCH_TRANSACTION: i32 = 251;
/// A failover aborts a transaction once or twice. More aborts than this are caused by the effect.
const MAX_ABORTS_IN_A_ROW: u32 = 5;

/// An open transaction, for an effect to use. Only what is given [`Self::session`] is part of it.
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
        TransactionHandle { session, database: self.database }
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
}

impl TransactionHandle {
    /// Fails if the attempt has ended, or its transaction is being held.
    pub(crate) fn open(&self) -> Result<Transaction, Failure> {
        let session = self.session.upgrade().and_then(|session| session.try_lock_owned().ok());
        let kept =
            || Failure::Final(Error::effect("it kept its transaction after it had returned"));
        Ok(Transaction { session: session.ok_or_else(kept)?, database: self.database.clone() })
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
    pub(crate) fn of_effect(EffectError(error): EffectError) -> Self {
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

/// The driver's own loop has a fixed deadline, none for a silent server, and no pause between
/// tries at a commit.
///
/// `work` is no `AsyncFnMut`, because the compiler could then not prove that a call can be spawned.
pub(crate) async fn run<T, F: Future<Output = Result<T, Failure>>>(
    access: &Access,
    work: impl FnMut(TransactionHandle) -> F,
) -> Result<T, Error> {
    const ACTION: &str = "finish a transaction";
    access.prepare().await?;
    let backoff = Backoff::new(Duration::from_millis(4), Duration::from_secs(1), fastrand::u64(..));
    let mut retries = Retries { backoff, last_error: None };
    let call = access.link.call(ACTION, access.timeout, |client| {
        retries.until_committed(access.database(&client), work)
    });
    match (call.await, retries.last_error) {
        (Ok(outcome), _) => outcome,
        (Err(error), None) => Err(Error::database(error)),
        // Time ran out, and what was being retried says more than that.
        (Err(_), Some(error)) => {
            let action = format!("{ACTION} within {:?}", access.timeout);
            Err(Error::database(LinkError::new(&action, &error)))
        }
    }
}

struct Retries {
    backoff: Backoff,
    /// What is being retried, for the caller to report if time runs out.
    last_error: Option<DriverError>,
}

impl Retries {
    async fn until_committed<T, F: Future<Output = Result<T, Failure>>>(
        &mut self,
        database: Database,
        mut work: impl FnMut(TransactionHandle) -> F,
    ) -> Result<Result<T, Error>, DriverError> {
        let mut aborts = 0;
        loop {
            // With a session of its own, whatever an earlier run left behind cannot reach this one.
            let session = Arc::new(Mutex::new(database.client().start_session().await?));
            let handle =
                TransactionHandle { session: Arc::downgrade(&session), database: database.clone() };
            let failure = match self.try_once(&handle, work(handle.clone())).await {
                Ok(output) => return Ok(Ok(output)),
                Err(failure) => failure,
            };
            if let Ok(mut transaction) = handle.open() {
                // It fails only where the transaction has already ended.
                let _ = transaction.session().abort_transaction().await;
            }
            drop(session);
            let error = match failure {
                Failure::Driver(error) => error,
                Failure::Final(error) => return Ok(Err(error)),
            };
            aborts = if error_code(&error) == Some(NO_SUCH_TRANSACTION) { aborts + 1 } else { 0 };
            if aborts == MAX_ABORTS_IN_A_ROW {
                let text = "the server keeps aborting the transaction: the effect ignores a write \
                            that failed, or runs for longer than transactionLifetimeLimitSeconds";
                let fix = "return every write's error, use an upsert where a duplicate is \
                           expected, and keep the effect short";
                return Ok(Err(Error::new(ErrorKind::Aborted, text).with_fix(fix)));
            }
            self.wait_if(TRANSIENT_TRANSACTION_ERROR, error).await?;
        }
    }

    async fn try_once<T>(
        &mut self,
        handle: &TransactionHandle,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        (handle.open()?.session().start_transaction())
            .read_concern(ReadConcern::snapshot())
            .write_concern(WriteConcern::majority())
            .selection_criteria(ReadPreference::Primary.into())
            .await?;
        let output = work.await?;
        let mut transaction = handle.open()?;
        // Asking again is safe: the server commits a transaction once, and remembers that it did.
        while let Err(error) = transaction.session().commit_transaction().await {
            self.wait_if(UNKNOWN_TRANSACTION_COMMIT_RESULT, error).await?;
        }
        Ok(output)
    }

    /// Pauses after an error that has `label`, and returns any other.
    async fn wait_if(&mut self, label: &str, error: DriverError) -> Result<(), DriverError> {
        if !error.contains_label(label) {
            self.last_error = None;
            return Err(error);
        }
        tracing::debug!(label, error = %error.kind, "trying a transaction again");
        self.last_error = Some(error);
        tokio::time::sleep(self.backoff.next_wait()).await;
        Ok(())
    }
}
