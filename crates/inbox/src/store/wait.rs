//! Sleeping until there is work.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use bson::{Document, RawDocumentBuf, doc};
use mongodb::Collection;
use mongodb::error::Error as DriverError;
use mongodb::options::{Hint, ReadConcern};
use tokio::sync::broadcast::{self, Receiver, Sender};
use tokio_util::task::AbortOnDropHandle;

use super::MessageStore;
use super::message::whole_number;
use super::schema::{self, INFLIGHT, PENDING};
use crate::access::{Access, millis};
use crate::limits::check_event;
use crate::{Error, ErrorKind};

/// A change stream is silent while a replica set has no majority, and a waiter is not told of a
/// claim that is made and abandoned.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

/// The one change stream that a store's waiters share, so that they hold one connection between
/// them. It lives as long as any of them waits.
#[derive(Debug, Default)]
pub(super) struct SharedWatcher(Mutex<Weak<Watcher>>);

#[derive(Debug)]
struct Watcher {
    signals: Sender<Signal>,
    _task: AbortOnDropHandle<Infallible>,
}

#[derive(Clone, Debug)]
enum Signal {
    /// There may be work for this event, or for any.
    Look(Option<Arc<str>>),
    Failed(Arc<Error>),
}

impl MessageStore {
    /// Returns when a message of `event` is due: appended, nacked, revived, at the end of its
    /// delay, or with its claim expired. Another worker may still fetch it first.
    ///
    /// It claims nothing, so it is safe to cancel.
    pub async fn wait(&self, event: &str) -> Result<(), Error> {
        check_event(event)?;
        self.check_settings()?;
        if self.time_to_work(event).await?.is_zero() {
            return Ok(());
        }
        let (_watcher, mut signals) = self.watcher.join(&self.access);
        loop {
            // This look covers every signal so far.
            signals = signals.resubscribe();
            let sleep = self.time_to_work(event).await?;
            if sleep.is_zero() {
                return Ok(());
            }
            tokio::time::timeout(sleep, signal_for(event, &mut signals)).await.unwrap_or(Ok(()))?;
        }
    }

    async fn time_to_work(&self, event: &str) -> Result<Duration, Error> {
        let look = self.access.call("look for work", async |messages| {
            let due = time_left(&messages, event, PENDING, 0).await?;
            if due.is_none() {
                return Ok(Duration::ZERO);
            }
            let expiry = time_left(&messages, event, INFLIGHT, millis(self.visibility_timeout));
            let timed = due.min(expiry.await?).unwrap_or_default();
            // Only a sweep makes such a message ready.
            Ok(timed.max(self.sweeps.pause()).min(LONGEST_SLEEP))
        });
        look.await
    }
}

/// The time, on the server's clock, until the first message with `status` is `offset` ms past its
/// due or claim time. It is `None` if that message has no such time.
async fn time_left(
    messages: &Collection<Document>,
    event: &str,
    status: &str,
    offset: i64,
) -> Result<Option<Duration>, DriverError> {
    let (field, index) = match status {
        PENDING => ("due_at", schema::pending_by_turn()),
        _ => ("inflight_at", schema::inflight_by_age()),
    };
    let date = doc! { "$convert": { "input": format!("${field}"), "to": "date", "onError": null } };
    let raw = messages.clone_with_type::<RawDocumentBuf>();
    let first = (raw.find_one(doc! { "event_name": event, "status": status }))
        .sort(doc! { field: 1 })
        .hint(Hint::Keys(index))
        .projection(doc! { "left": { "$subtract": [date, "$$NOW"] } });
    let Some(first) = first.await? else { return Ok(Some(Duration::MAX)) };
    let left = whole_number(&first, "left").map(|left| left.saturating_add(offset).max(0));
    Ok(left.map(|left| Duration::from_millis(left.unsigned_abs())))
}

async fn signal_for(event: &str, signals: &mut Receiver<Signal>) -> Result<(), Error> {
    loop {
        match signals.recv().await {
            Ok(Signal::Look(Some(other))) if *other != *event => {}
            Ok(Signal::Failed(error)) => return Err(error.copy()),
            // Signals that were missed may have been for this event.
            Ok(Signal::Look(_)) | Err(_) => return Ok(()),
        }
    }
}

impl SharedWatcher {
    fn join(&self, access: &Access) -> (Arc<Watcher>, Receiver<Signal>) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let watcher = current.upgrade().unwrap_or_else(|| {
            let signals = broadcast::Sender::new(256);
            let task = tokio::spawn(watch(access.clone(), signals.clone()));
            Arc::new(Watcher { signals, _task: AbortOnDropHandle::new(task) })
        });
        *current = Arc::downgrade(&watcher);
        let signals = watcher.signals.subscribe();
        (watcher, signals)
    }
}

async fn watch(access: Access, signals: Sender<Signal>) -> Infallible {
    let mut warned = false;
    loop {
        // Until the stream is back, each waiter looks for itself after every try.
        let _ = signals.send(match follow(&access, &signals).await {
            Err(error) if error.kind() == ErrorKind::Refused => Signal::Failed(Arc::new(error)),
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!("{error:#}");
                Signal::Look(None)
            }
            _ => Signal::Look(None),
        });
        tokio::time::sleep(REOPEN_PAUSE).await;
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
    // What was written between a waiter's look and the start of the stream is not in the stream.
    let _ = signals.send(Signal::Look(None));
    while changes.is_alive() {
        if let Some(change) = access.call(ACTION, |_| changes.next_if_any()).await? {
            let event = change.get_document("fullDocument").and_then(|it| it.get_str("event_name"));
            let _ = signals.send(Signal::Look(event.ok().map(Into::into)));
        }
    }
    Ok(())
}
