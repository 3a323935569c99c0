//! One attempt's session, whose transaction is ended on the server however the attempt ends.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_mongo_link::error_code;
use mongodb::error::{Error as DriverError, ErrorKind as DriverErrorKind};
use mongodb::options::{ReadPreference, WriteConcern};
use mongodb::{Client, ClientSession};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::access::Access;

/// By default the server ends a transaction by itself within this time.
const GIVE_UP_AFTER: Duration = Duration::from_secs(90);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// If it is dropped while its transaction may be open, a task ends that transaction.
///
/// The driver's own abort on drop is not enough. It is not sent during the first operation or the
/// commit, nor while the effect keeps the session, and it waits behind an operation that still runs.
pub(crate) struct Session<'a> {
    access: &'a Access,
    client: Client,
    id: Document,
    inner: Arc<Mutex<ClientSession>>,
    may_be_open: bool,
    _tracked: TaskTrackerToken,
}

impl<'a> Session<'a> {
    pub(crate) async fn start(access: &'a Access, client: Client) -> Result<Self, DriverError> {
        let session = client.start_session().await?;
        let id = session.id().clone();
        let (inner, _tracked) = (Arc::new(Mutex::new(session)), access.transactions.token());
        Ok(Self { access, client, id, inner, may_be_open: true, _tracked })
    }

    pub(crate) fn downgrade(&self) -> Weak<Mutex<ClientSession>> {
        Arc::downgrade(&self.inner)
    }

    pub(crate) fn committed(mut self) {
        self.may_be_open = false;
    }

    /// `error` is the driver's error that ended the attempt, if one did.
    pub(crate) async fn abort(mut self, error: Option<&DriverError>) {
        let Ok(mut session) = self.inner.clone().try_lock_owned() else { return };
        self.may_be_open = match error.filter(|error| error_code(error).is_none()) {
            // The server is out of reach, and the driver would not say that its abort was lost.
            Some(error) => {
                session.operation_time().is_some() || matches!(*error.kind, DriverErrorKind::Io(_))
            }
            None => session.abort_transaction().await.is_err(),
        };
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let Some(runtime) = Handle::try_current().ok().filter(|_| self.may_be_open) else { return };
        // The task keeps the session out of the driver's pool, so no other call is killed with it.
        let (client, id, session) = (self.client.clone(), self.id.clone(), self.inner.clone());
        // The lock is taken at once, so that a message that was kept cannot write with the session.
        let (access, locked) = (self.access.clone(), session.clone().try_lock_owned());
        let end = async move {
            let end = async {
                kill(&client, id).await;
                if let Ok(mut session) = locked {
                    close(&access, &mut session).await;
                }
            };
            if timeout(GIVE_UP_AFTER, end).await.is_err() {
                tracing::warn!(
                    "cannot reach MongoDB to end a transaction in {}; its documents stay locked \
                     until transactionLifetimeLimitSeconds has passed",
                    access.database
                );
            }
            drop(session);
        };
        self.access.transactions.spawn_on(end, &runtime);
    }
}

/// Interrupts the session's operation and aborts its transaction, as any user may for their own.
/// It returns once the server has answered, even with a refusal.
async fn kill(client: &Client, id: Document) {
    let admin = client.database("admin");
    loop {
        match timeout(CALL_TIMEOUT, admin.run_command(doc! { "killSessions": [&id] })).await {
            Ok(Ok(_)) => return,
            Ok(Err(error)) if error_code(&error).is_some() => return,
            Ok(Err(error)) if matches!(*error.kind, DriverErrorKind::Shutdown) => return,
            _ => sleep(RETRY_INTERVAL).await,
        }
    }
}

/// Aborts in the ordinary way too, for a server that refuses `killSessions`. Errors are ignored,
/// because each step fails where there is nothing left for it to do.
async fn close(access: &Access, session: &mut ClientSession) {
    let has_had_reply = session.operation_time().is_some();
    let _ = session.abort_transaction().await;
    if has_had_reply {
        return;
    }
    // The first operation may still be on its way, and would open the transaction after the kill.
    // The server refuses it once it has seen a later transaction of the same session.
    let start = session.start_transaction().selection_criteria(ReadPreference::Primary.into());
    if start.write_concern(WriteConcern::nodes(1)).await.is_ok() {
        let collection = access.collection(&session.client());
        let _ = collection.find_one(doc! { "_id": null }).session(&mut *session).await;
        let _ = session.abort_transaction().await;
    }
}
