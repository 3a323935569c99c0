//! One waiting cursor in place of many.
//!
//! Every write to a replica set wakes every cursor that waits on it, so a hundred idle feeds cost
//! the server a hundred wake-ups for each write. They can wait here instead, while one cursor on
//! the oplog listens for them all. It is only a hint: whoever waits here also asks the server now
//! and then, so a ring that never comes costs time and loses nothing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bson::{RawDocument, doc};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::error::UNAUTHORIZED;
use crate::{Cursor, LinkError, MongoLink};

/// Fewer cursors than this cost the server about as much as the bell does.
const CROWD: usize = 16;
const WAIT: Duration = Duration::from_secs(1);
/// After a ring, so that a busy collection's writes come in batches.
const PAUSE: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(30);
/// A standby keeps its cursors, and reads none of them.
const DESERTED: Duration = Duration::from_secs(60);
const BATCH_BYTES: usize = 64 << 10;

/// Whether the bell listens for a namespace. Each write there marks it as changed.
pub(crate) type Ear = watch::Receiver<bool>;

#[derive(Default)]
pub(crate) struct Bell(Mutex<State>);

#[derive(Default)]
struct State {
    namespaces: HashMap<String, watch::Sender<bool>>,
    asked_at: Option<Instant>,
    has_ringer: bool,
}

/// The task that listens, for as long as there is a crowd.
struct Ringer {
    link: MongoLink,
    cursor: Cursor,
}

impl MongoLink {
    /// How many connections this many tailing cursors can keep waiting at once.
    #[doc(hidden)]
    pub fn waiting_connections(cursors: usize) -> usize {
        cursors + usize::from(cursors >= CROWD)
    }

    pub(crate) fn ear(&self, namespace: &str) -> Ear {
        self.bell.state().namespaces.entry(namespace.to_owned()).or_default().subscribe()
    }

    /// Starts the bell if there is a crowd, and keeps it going.
    pub(crate) fn ask_for_bell(&self) {
        let mut state = self.bell.state();
        state.asked_at = Some(Instant::now());
        if !state.has_ringer && state.has_crowd() {
            state.has_ringer = true;
            drop(state);
            tokio::spawn(Ringer { link: self.clone(), cursor: Cursor::oplog(self) }.run());
        }
    }
}

impl Bell {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends everyone back to waiting on the server.
    fn fall_silent(&self) {
        for ears in self.state().namespaces.values() {
            ears.send_if_modified(std::mem::take);
        }
    }
}

impl State {
    fn has_crowd(&mut self) -> bool {
        self.namespaces.retain(|_, ears| !ears.is_closed());
        self.namespaces.values().map(watch::Sender::receiver_count).sum::<usize>() >= CROWD
            && self.asked_at.is_some_and(|at| at.elapsed() < DESERTED)
    }

    fn ring(&self, entry: &RawDocument) {
        let batched = entry.get_document("o").and_then(|command| command.get_array("applyOps"));
        let batched = batched.into_iter().flatten().filter_map(|one| one.ok()?.as_document());
        for operation in batched.chain([entry]) {
            if let Some(ears) = operation.get_str("ns").ok().and_then(|ns| self.namespaces.get(ns))
            {
                ears.send_modify(|_| ());
            }
        }
    }
}

impl Ringer {
    async fn run(mut self) {
        let link = self.link.clone();
        let dispersed = async {
            while link.bell.state().has_crowd() {
                sleep(WAIT).await;
            }
        };
        tokio::select! {
            () = dispersed => {}
            never = self.listen_for_ever() => match never {},
        }
    }

    async fn listen_for_ever(&mut self) -> Infallible {
        let mut advised = false;
        loop {
            let outcome = self.listen().await;
            self.link.bell.fall_silent();
            let Err(error) = outcome else { continue };
            if error.code() == Some(UNAUTHORIZED) && !std::mem::replace(&mut advised, true) {
                tracing::info!(
                    "each idle feed keeps a cursor waiting; with the action find on local.oplog.rs they would share one"
                );
            }
            tracing::debug!("{error}");
            sleep(RETRY).await;
        }
    }

    /// Ends when there is a new namespace to listen for.
    async fn listen(&mut self) -> Result<(), LinkError> {
        // Feeds start together, and each new list of them costs everyone a wait on the server.
        sleep(WAIT).await;
        let names: Vec<String> = self.link.bell.state().namespaces.keys().cloned().collect();
        self.open(&names).await?;
        for (name, ears) in &self.link.bell.state().namespaces {
            ears.send_replace(names.contains(name));
        }
        while self.cursor.is_open() && self.covers_all() {
            let entries = self.cursor.more(BATCH_BYTES, Some(WAIT)).await?.documents;
            entries.iter().for_each(|entry| self.link.bell.state().ring(entry));
            sleep(PAUSE).await;
        }
        Ok(())
    }

    fn covers_all(&self) -> bool {
        self.link.bell.state().namespaces.values().all(|ears| *ears.borrow())
    }

    async fn open(&mut self, names: &[String]) -> Result<(), LinkError> {
        let start = self.cursor.newest_oplog_time().await?;
        let wanted = [doc! { "ns": { "$in": names } }, doc! { "o.applyOps.ns": { "$in": names } }];
        let filter = doc! { "ts": { "$gte": start }, "$or": wanted.to_vec() };
        let tail = doc! {
            "filter": filter, "projection": { "ns": 1, "o.applyOps.ns": 1 },
            "tailable": true, "awaitData": true, "batchSize": 0,
        };
        self.cursor.find_in_oplog(tail).await.map(drop)
    }
}

impl Drop for Ringer {
    fn drop(&mut self) {
        self.link.bell.fall_silent();
        self.link.bell.state().has_ringer = false;
    }
}
