//! Runs work in a transaction until it commits, or fails for a reason of its own.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_core::Backoff;
use dispatcher_mongo_link::{LinkError, error_code};
use mongodb::error::{
    Error as DriverError, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT,
};
use mongodb::options::{ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, ClientSession, Database};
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
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("database", &self.database.name()).finish()
    }
}

/// A weak handle through which a bus handler takes the transaction.
#[cfg(feature = "bus")]
pub(crate) struct WeakTransaction {
    session: std::sync::Weak<Mutex<ClientSession>>,
    database: Database,
    /// Set once the transaction has been taken.
    pub(crate) used: Arc<std::sync::OnceLock<()>>,
}

#[cfg(feature = "bus")]
impl WeakTransaction {
    pub(crate) fn of(Transaction { session, database }: Transaction) -> Self {
        let session = Arc::downgrade(OwnedMutexGuard::mutex(&session));
        Self { session, database, used: Arc::default() }
    }

    /// `None` if the transaction has ended, or is taken.
    pub(crate) fn take(&self) -> Option<Transaction> {
        let session = self.session.upgrade()?.try_lock_owned().ok()?;
        self.used.get_or_init(|| ());
        Some(Transaction { session, database: self.database.clone() })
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

/// The session of a transaction, which the inbox and the effect use in turn.
#[derive(Clone)]
pub(crate) struct Attempt {
    session: Arc<Mutex<ClientSession>>,
    database: Database,
}

impl Attempt {
    pub(crate) fn open(&self) -> Result<Transaction, Failure> {
        let session = Arc::clone(&self.session).try_lock_owned().map_err(|_| {
            Failure::Final(Error::effect("it kept its transaction after it had returned"))
        })?;
        Ok(Transaction { session, database: self.database.clone() })
    }
}

/// The work of a transaction.
pub(crate) trait Work {
    type Output;

    async fn attempt(&mut self, attempt: &Attempt) -> Result<Self::Output, Failure>;
}

/// The driver's own loop has a fixed deadline, none for a silent server, and no pause between
/// tries at a commit.
pub(crate) async fn run<W: Work>(access: &Access, mut work: W) -> Result<W::Output, Error> {
    const ACTION: &str = "finish a transaction";
    access.prepare().await?;
    let mut last_error = None;
    let call = access.link.call(ACTION, access.timeout, |client| {
        until_committed(access, client, &mut work, &mut last_error)
    });
    match (call.await, last_error) {
        (Ok(outcome), _) => outcome,
        (Err(error), None) => Err(Error::database(error)),
        // Time ran out, and what was being retried says more than that.
        (Err(_), Some(error)) => {
            let action = format!("{ACTION} within {:?}", access.timeout);
            Err(Error::database(LinkError::new(&action, &error)))
        }
    }
}

async fn until_committed<W: Work>(
    access: &Access,
    client: Client,
    work: &mut W,
    last_error: &mut Option<DriverError>,
) -> Result<Result<W::Output, Error>, DriverError> {
    let backoff = Backoff::new(Duration::from_millis(4), Duration::from_secs(1), fastrand::u64(..));
    let mut retries = Retries { backoff, last_error };
    let mut aborts = 0;
    loop {
        // With a session of its own, whatever an earlier run left behind cannot reach this one.
        let session = Arc::new(Mutex::new(client.start_session().await?));
        let attempt = Attempt { session, database: access.database(&client) };
        let failure = match try_once(&attempt, work, &mut retries).await {
            Ok(output) => return Ok(Ok(output)),
            Err(failure) => failure,
        };
        if let Ok(mut transaction) = attempt.open() {
            // It fails only where the transaction has already ended.
            let _ = transaction.session().abort_transaction().await;
        }
        drop(attempt);
        let error = match failure {
            Failure::Driver(error) => error,
            Failure::Final(error) => return Ok(Err(error)),
        };
        aborts = if error_code(&error) == Some(NO_SUCH_TRANSACTION) { aborts + 1 } else { 0 };
        if aborts == MAX_ABORTS_IN_A_ROW {
            let text = "the server keeps aborting the transaction: the effect ignores a write that \
                        failed, or runs for longer than transactionLifetimeLimitSeconds";
            let fix = "return every write's error, use an upsert where a duplicate is expected, and \
                       keep the effect short";
            return Ok(Err(Error::new(ErrorKind::Aborted, text).with_fix(fix)));
        }
        retries.wait_if(TRANSIENT_TRANSACTION_ERROR, error).await?;
    }
}

async fn try_once<W: Work>(
    attempt: &Attempt,
    work: &mut W,
    retries: &mut Retries<'_>,
) -> Result<W::Output, Failure> {
    (attempt.open()?.session().start_transaction())
        .read_concern(ReadConcern::snapshot())
        .write_concern(WriteConcern::majority())
        .selection_criteria(ReadPreference::Primary.into())
        .await?;
    let output = work.attempt(attempt).await?;
    let mut transaction = attempt.open()?;
    // Asking again is safe: the server commits a transaction once, and remembers that it did.
    while let Err(error) = transaction.session().commit_transaction().await {
        retries.wait_if(UNKNOWN_TRANSACTION_COMMIT_RESULT, error).await?;
    }
    Ok(output)
}

struct Retries<'a> {
    backoff: Backoff,
    /// What is being retried, for the caller to report if time runs out.
    last_error: &'a mut Option<DriverError>,
}

impl Retries<'_> {
    /// Pauses after an error that has `label`, and returns any other.
    async fn wait_if(&mut self, label: &str, error: DriverError) -> Result<(), DriverError> {
        if !error.contains_label(label) {
            *self.last_error = None;
            return Err(error);
        }
        tracing::debug!(label, error = %error.kind, "trying a transaction again");
        *self.last_error = Some(error);
        tokio::time::sleep(self.backoff.next_wait()).await;
        Ok(())
    }
}
