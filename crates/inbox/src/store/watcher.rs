//! The change stream that tells a store's waiters of new work.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::Fault;
use dispatcher_io::Reconnect;
use mongodb::options::ReadConcern;
use tokio::sync::broadcast::{self, Sender};
use tokio_util::task::AbortOnDropHandle;

use super::schema::PENDING;
use crate::access::Access;
use crate::{Error, ErrorKind};

/// The one change stream that a store's waiters share, so that they hold one connection between
/// them. It lives as long as any of them waits.
#[derive(Debug, Default)]
pub(super) struct SharedWatcher(Mutex<Weak<Watcher>>);

#[derive(Debug)]
pub(super) struct Watcher {
    signals: Sender<Signal>,
    _task: AbortOnDropHandle<Infallible>,
}

/// The event that may have work, or `None` if any event may. An error ends every wait.
type Signal = Result<Option<Arc<str>>, Fault>;

impl SharedWatcher {
    pub(super) fn get_or_start(&self, access: &Access) -> Arc<Watcher> {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let watcher = current.upgrade().unwrap_or_else(|| {
            let signals = broadcast::Sender::new(256);
            let task = tokio::spawn(watch(access.clone(), signals.clone()));
            Arc::new(Watcher { signals, _task: AbortOnDropHandle::new(task) })
        });
        *current = Arc::downgrade(&watcher);
        watcher
    }
}

impl Watcher {
    /// Completes once `event` may have work that came after this call, which need not be awaited yet.
    pub(super) fn changed(&self, event: &str) -> impl Future<Output = Result<(), Error>> {
        let mut signals = self.signals.subscribe();
        async move {
            loop {
                match signals.recv().await {
                    Ok(Ok(Some(other))) if *other != *event => {}
                    Ok(Err(fault)) => return Err(Error::database(fault)),
                    // Signals that were missed may have been for this event.
                    Ok(Ok(_)) | Err(_) => return Ok(()),
                }
            }
        }
    }
}

async fn watch(access: Access, signals: Sender<Signal>) -> Infallible {
    let (mut reconnect, mut has_warned) = (Reconnect::new(Duration::from_secs(1)), false);
    loop {
        // Until the stream is back, each waiter queries the collection after every attempt.
        let _ = signals.send(match follow(&access, &signals).await {
            Err(error) if error.kind() == ErrorKind::Refused => Err(error.fault),
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("polling for messages until the change stream is back: {error:#}");
                Ok(None)
            }
            _ => Ok(None),
        });
        reconnect.wait().await;
    }
}

/// Passes on changes until the stream ends or fails.
async fn follow(access: &Access, signals: &Sender<Signal>) -> Result<(), Error> {
    const ACTION: &str = "watch for messages";
    let pipeline = [
        doc! { "$match": { "$or": [
            { "fullDocument.status": PENDING },
            { "updateDescription.updatedFields.status": PENDING },
        ] } },
        doc! { "$project": { "operationType": 1, "fullDocument.event_name": 1 } },
    ];
    let open = access.call(ACTION, async |messages| {
        messages.watch().pipeline(pipeline).read_concern(ReadConcern::majority()).await
    });
    let mut changes = open.await?.with_type::<Document>();
    // What was written between a waiter's query and the start of the stream is not in the stream.
    let _ = signals.send(Ok(None));
    while changes.is_alive() {
        if let Some(change) = access.call(ACTION, |_| changes.next_if_any()).await? {
            let event = change.get_document("fullDocument").and_then(|it| it.get_str("event_name"));
            let _ = signals.send(Ok(event.ok().map(Into::into)));
        }
    }
    Ok(())
}
