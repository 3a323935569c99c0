//! Runs work in a transaction until it commits, fails for a reason of its own, or runs out of time.

use std::time::Duration;

use bson::doc;
use dispatcher_core::{Backoff, Fault};
use dispatcher_mongo_link::{LinkError, error_code};
use mongodb::Client;
use mongodb::error::{
    Error as DriverError, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT,
};
use mongodb::options::{ReadConcern, ReadPreference, WriteConcern};
use tokio::time::{Instant, sleep, timeout};

use crate::access::Access;
use crate::session::Session;
use crate::transaction::{EffectTimer, Failure, TransactionHandle};
use crate::{Error, ErrorKind};

const ACTION: &str = "finish a transaction";
/// LockTimeout and WriteConflict.
const LOCKED: [i32; 2] = [24, 112];
const NO_SUCH_TRANSACTION: i32 = 251;
/// A failover aborts a transaction once or twice. More aborts than this are caused by the effect.
const MAX_ABORTS_IN_A_ROW: u32 = 5;
/// Two busy handlers conflict for less time than this. Letting more handlers start during such a
/// conflict would only add to it.
const SHORT_CONFLICT: Duration = Duration::from_millis(100);
const WARN_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// The driver's own loop has a fixed deadline, none for a silent server, and no pause between
/// tries at a commit. `wait_for_lock` sleeps between tries while a document stays locked.
///
/// `work` is no `AsyncFnMut`, because the compiler could then not prove that a call can be spawned.
pub(crate) async fn run<T, F, W>(
    access: &Access,
    wait_for_lock: impl Fn(Duration) -> W,
    work: impl FnMut(TransactionHandle) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Failure>>,
    W: Future<Output = ()>,
{
    access.prepare().await?;
    let mut attempts = Attempts {
        access,
        backoff: Backoff::new(Duration::from_millis(4), Duration::from_secs(1), fastrand::u64(..)),
        started: Instant::now(),
        effect_timer: EffectTimer::default(),
        last_error: None,
        aborts: 0,
    };
    match timeout(access.timeout, attempts.until_committed(wait_for_lock, work)).await {
        Ok(Some(outcome)) => outcome,
        Ok(None) | Err(_) => Err(attempts.explain_timeout().await),
    }
}

struct Attempts<'a> {
    access: &'a Access,
    backoff: Backoff,
    started: Instant,
    effect_timer: EffectTimer,
    /// What is being retried, for the caller to report if time runs out.
    last_error: Option<DriverError>,
    /// How many of the latest attempts the server has aborted.
    aborts: u32,
}

impl Attempts<'_> {
    /// `None` means that time has run out.
    async fn until_committed<T, F, W>(
        &mut self,
        wait_for_lock: impl Fn(Duration) -> W,
        mut work: impl FnMut(TransactionHandle) -> F,
    ) -> Option<Result<T, Error>>
    where
        F: Future<Output = Result<T, Failure>>,
        W: Future<Output = ()>,
    {
        let Access { link, timeout: limit, .. } = self.access;
        loop {
            // Each attempt is a call of its own, so that the link can replace a client that fails.
            let mut driver_error = None;
            let call = link.call(ACTION, *limit, async |client| {
                let outcome = self.attempt(client, &mut work).await;
                outcome.inspect_err(|error| driver_error = Some(error.clone()))
            });
            let error = match (call.await, driver_error) {
                (Ok(outcome), _) => return Some(outcome),
                (_, Some(error)) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => error,
                (_, None) if self.started.elapsed() >= *limit => return None,
                (Err(error), _) => return Some(Err(self.access.failed(error))),
            };
            let is_abort = error_code(&error) == Some(NO_SUCH_TRANSACTION);
            self.aborts = if is_abort { self.aborts + 1 } else { 0 };
            if self.aborts == MAX_ABORTS_IN_A_ROW {
                return Some(Err(aborted()));
            }
            let is_lasting_lock = is_lock(&error) && self.started.elapsed() > SHORT_CONFLICT;
            match self.next_wait(error) {
                wait if is_lasting_lock => wait_for_lock(wait).await,
                wait => sleep(wait).await,
            }
        }
    }

    /// With a session of its own, whatever an earlier attempt left behind cannot reach this one.
    async fn attempt<T, F: Future<Output = Result<T, Failure>>>(
        &mut self,
        client: Client,
        work: &mut impl FnMut(TransactionHandle) -> F,
    ) -> Result<Result<T, Error>, DriverError> {
        let database = self.access.database(&client);
        let session = Session::start(self.access, client).await?;
        let handle =
            TransactionHandle::new(session.downgrade(), database, self.effect_timer.clone());
        match self.commit(&handle, work(handle.clone())).await {
            Ok(output) => {
                session.committed();
                Ok(Ok(output))
            }
            Err(Failure::Driver(error)) => {
                session.abort(Some(&error)).await;
                Err(error)
            }
            Err(Failure::Final(error)) => {
                session.abort(None).await;
                Ok(Err(error))
            }
        }
    }

    async fn commit<T>(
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
            if !error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) {
                return Err(error.into());
            }
            sleep(self.next_wait(error)).await;
        }
        Ok(output)
    }

    /// Notes an error that is to be retried, and says how long to wait first.
    fn next_wait(&mut self, error: DriverError) -> Duration {
        let waited = self.started.elapsed();
        if waited >= WARN_AFTER && self.access.warnings.is_due() {
            let action = format!("{ACTION} in {} for {waited:.0?}", self.access.database);
            tracing::warn!("{:#}", describe(&action, &error).with_context("still trying"));
        } else {
            tracing::debug!(code = error_code(&error), "trying a transaction again");
        }
        self.last_error = Some(error);
        self.backoff.next_wait()
    }

    async fn explain_timeout(self) -> Error {
        let Access { link, timeout: limit, .. } = self.access;
        // An effect also takes long if MongoDB does not answer it, which a ping then shows.
        let ping =
            async |client: Client| client.database("admin").run_command(doc! { "ping": 1 }).await;
        if self.effect_timer.longest() >= *limit / 2
            && link.call(ACTION, PING_TIMEOUT, ping).await.is_ok()
        {
            let text = format!("the effect did not finish within {limit:?}");
            let fix = "look for a call in it that hangs, or for a query that needs an index";
            return Error::new(ErrorKind::EffectTimeout, text).with_fix(fix);
        }
        match &self.last_error {
            Some(_) if self.aborts > 1 => aborted(),
            Some(error) => Error::database(describe(&format!("{ACTION} within {limit:?}"), error)),
            None => Error::database(Fault::transient(format!(
                "cannot {ACTION}: MongoDB did not answer within {limit:?}"
            ))),
        }
    }
}

fn is_lock(error: &DriverError) -> bool {
    error_code(error).is_some_and(|code| LOCKED.contains(&code))
}

fn describe(action: &str, error: &DriverError) -> Fault {
    let Some(code) = error_code(error).filter(|_| is_lock(error)) else {
        return LinkError::new(action, error).into();
    };
    let text =
        format!("cannot {action}: another operation holds a lock that it needs (code {code})");
    Fault::transient(text).with_source(DriverError::from((*error.kind).clone())).with_fix(
        "MongoDB ends a dead process's transaction after transactionLifetimeLimitSeconds; to end \
         it sooner, find it with db.currentOp({\"transaction\": {$exists: true}}) and use killSessions",
    )
}

fn aborted() -> Error {
    let text = "the server keeps aborting the transaction: the effect ignores a write that failed, \
                or runs for longer than transactionLifetimeLimitSeconds";
    let fix = "return every write's error, use an upsert where a duplicate is expected, and keep \
               the effect short";
    Error::new(ErrorKind::Aborted, text).with_fix(fix)
}
