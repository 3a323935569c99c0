//! Writes commits, remembers them, and checks what arrived against that.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use mongodb::Collection;
use mongodb::options::WriteConcern;
use tokio::task::JoinSet;

use crate::{Commit, Consumer, TEST_TIMEOUT, eventually};

/// The commits that must be delivered. Clones share one record.
#[derive(Clone, Debug)]
pub struct Ledger(Arc<Mutex<Book>>);

/// How the deliveries compare with what was written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Audit {
    /// How many commits were written.
    pub written: usize,
    /// The ids that never arrived.
    pub lost: Vec<String>,
    /// How many deliveries repeated an earlier one.
    pub duplicated: usize,
    /// The ids that first arrived after a later commit of their stream.
    pub out_of_order: Vec<String>,
    /// The ids that arrived and are not in the ledger.
    pub unexpected: Vec<String>,
}

/// Writers that run until they are stopped or dropped.
#[derive(Debug)]
pub struct Load {
    stop: Arc<AtomicBool>,
    tasks: JoinSet<()>,
}

#[derive(Debug)]
struct Book {
    random: fastrand::Rng,
    next_sequences: Vec<i32>,
    /// The stream and sequence of each id.
    written: HashMap<String, (String, i32)>,
}

impl Ledger {
    /// An empty ledger that spreads its commits over `streams` streams.
    pub fn new(streams: usize) -> Self {
        let (random, next_sequences) = (fastrand::Rng::with_seed(1), vec![0; streams]);
        Self(Arc::new(Mutex::new(Book { random, next_sequences, written: HashMap::new() })))
    }

    /// The next commit of a random stream. It is not expected until it is recorded.
    pub fn draft(&self) -> Commit {
        self.draft_for(0, 1)
    }

    /// Each of several writers has streams of its own, which keeps a stream's inserts in order.
    fn draft_for(&self, writer: usize, writers: usize) -> Commit {
        let book = &mut *self.0.lock().unwrap();
        let stream = book.random.usize(..book.next_sequences.len() / writers) * writers + writer;
        book.next_sequences[stream] += 1;
        Commit::new(format!("order-{stream}"), book.next_sequences[stream] - 1)
    }

    /// Expects `commit` to be delivered, and returns it for the caller to insert.
    pub fn record(&self, commit: Commit) -> Document {
        let commit = commit.build();
        let id = commit.get_str("id").expect("an id").to_owned();
        let stream = commit.get("streamId").expect("a stream").to_string();
        let sequence = commit.get_i32("commitSequence").expect("a sequence");
        self.0.lock().unwrap().written.insert(id, (stream, sequence));
        commit
    }

    /// Records `count` new commits and returns them for the caller to insert.
    pub fn batch(&self, count: usize) -> Vec<Document> {
        (0..count).map(|_| self.record(self.draft())).collect()
    }

    /// How many commits are recorded.
    pub fn written(&self) -> usize {
        self.0.lock().unwrap().written.len()
    }

    /// Records `count` new commits and stores them one by one. A majority has them on return.
    pub async fn write(&self, collection: &Collection<Document>, count: usize) {
        for (index, commit) in self.batch(count).into_iter().enumerate() {
            let last = index + 1 == count;
            let concern = if last { WriteConcern::majority() } else { WriteConcern::nodes(1) };
            collection.insert_one(commit).write_concern(concern).await.expect("an insert");
        }
    }

    /// Records `commit` and stores it on a majority, trying again through a failover.
    pub async fn insert(&self, collection: &Collection<Document>, commit: Commit) -> Document {
        let commit = self.record(commit);
        let started = Instant::now();
        let first = collection.insert_one(&commit).write_concern(WriteConcern::majority());
        let mut failure = first.await.err();
        while let Some(error) = failure {
            assert!(started.elapsed() < TEST_TIMEOUT, "cannot store a commit: {error}");
            tokio::time::sleep(Duration::from_millis(100)).await;
            // The insert may have landed. An upsert inserts it or changes nothing.
            let again = collection.replace_one(doc! { "_id": commit.get("_id") }, &commit);
            failure = again.upsert(true).write_concern(WriteConcern::majority()).await.err();
        }
        commit
    }

    /// Keeps inserting commits, with `pause` between them.
    pub fn load(&self, collection: &Collection<Document>, pause: Duration) -> Load {
        self.parallel_load(collection, pause, 1)
    }

    /// Like [`Self::load`], with several writers at once. It needs a stream for each.
    pub fn parallel_load(
        &self,
        collection: &Collection<Document>,
        pause: Duration,
        writers: usize,
    ) -> Load {
        let (stop, mut tasks) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for writer in 0..writers {
            let (ledger, collection, stopped) = (self.clone(), collection.clone(), stop.clone());
            tasks.spawn(async move {
                while !stopped.load(Ordering::Relaxed) {
                    ledger.insert(&collection, ledger.draft_for(writer, writers)).await;
                    tokio::time::sleep(pause).await;
                }
            });
        }
        Load { stop, tasks }
    }

    /// Compares message ids, in their order of arrival, with the record.
    pub fn audit(&self, arrived: impl IntoIterator<Item = impl AsRef<str>>) -> Audit {
        let book = self.0.lock().unwrap();
        let mut audit = Audit { written: book.written.len(), ..Audit::default() };
        let mut seen = HashSet::new();
        let mut highest = HashMap::new();
        for id in arrived {
            let id = id.as_ref().to_owned();
            if !seen.insert(id.clone()) {
                audit.duplicated += 1;
            } else if let Some((stream, sequence)) = book.written.get(&id) {
                let highest = highest.entry(stream).or_insert(sequence);
                if sequence < *highest {
                    audit.out_of_order.push(id);
                }
                *highest = sequence.max(*highest);
            } else {
                audit.unexpected.push(id);
            }
        }
        audit.lost = book.written.keys().filter(|id| !seen.contains(*id)).cloned().collect();
        audit
    }

    /// Waits until every recorded commit has reached `consumer`, then asserts that each stream's
    /// first deliveries were in order and that nothing else came.
    pub async fn assert_delivered(&self, consumer: &Consumer) -> Audit {
        self.assert_arrived(|| consumer.ids()).await
    }

    /// The same, where `arrived` gives the message ids so far.
    pub async fn assert_arrived(&self, arrived: impl Fn() -> Vec<String>) -> Audit {
        let audit = eventually("every commit to arrive", async || {
            let audit = self.audit(arrived());
            if audit.lost.is_empty() { Ok(audit) } else { Err(audit.to_string()) }
        })
        .await;
        assert!(audit.out_of_order.is_empty() && audit.unexpected.is_empty(), "{audit}");
        audit
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { written, lost, duplicated, out_of_order, unexpected } = self;
        write!(f, "written {written}, lost {}, duplicated {duplicated}, ", lost.len())?;
        write!(f, "out of order {}, unexpected {}", out_of_order.len(), unexpected.len())
    }
}

impl Load {
    /// Lets the current inserts finish, so that everything recorded is also stored.
    pub async fn stop(self) {
        self.stop.store(true, Ordering::Relaxed);
        self.tasks.join_all().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_audit_finds_each_kind_of_flaw() {
        let ledger = Ledger::new(1);
        for (id, stream, sequence) in
            [("a0", "a", 0), ("a1", "a", 1), ("a2", "a", 2), ("b0", "b", 0)]
        {
            ledger.record(Commit::new(stream, sequence).set("id", id));
        }
        let clean = Audit { written: 4, duplicated: 1, ..Audit::default() };
        assert_eq!(ledger.audit(["a0", "a1", "b0", "a0", "a2"]), clean);

        let flawed = ledger.audit(["a2", "a0", "a1", "c0"]);
        assert_eq!(flawed.lost, ["b0"]);
        assert_eq!(flawed.out_of_order, ["a0", "a1"]);
        assert_eq!(flawed.unexpected, ["c0"]);
    }
}
