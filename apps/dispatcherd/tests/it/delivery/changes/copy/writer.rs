//! Seeded random writes to a few collections.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, Uuid, doc};
use dispatcher_testkit::Rng;
use futures_util::FutureExt;
use mongodb::error::{Error, ErrorKind, TRANSIENT_TRANSACTION_ERROR, WriteFailure};
use mongodb::options::UpdateModifications;
use mongodb::{ClientSession, Database};

use crate::delivery::changes::{create_with_images, rename};

/// The largest collection, and the first in a snapshot. It is never dropped or renamed at random.
pub(super) const LARGE: &str = "accounts";
pub(super) const SMALL: [&str; 3] = ["carts", "items", "users"];

/// The writes of one [`Writer::during`] must fit into an oplog of 1 MB.
const MOST_STEPS: usize = 250;
const FEWEST_STEPS: usize = 60;

pub(super) struct Writer {
    database: Database,
    session: ClientSession,
    random: Rng,
}

impl Writer {
    pub(super) async fn new(database: &Database, seed: u64) -> Self {
        let session = database.client().start_session().await.unwrap();
        Self { database: database.clone(), session, random: Rng::with_seed(seed) }
    }

    /// Stores three quarters of the ids that the collection can have.
    pub(super) async fn fill(&mut self, name: &str) {
        let numbers = (0..id_count(name)).filter(|number| number % 4 != 0);
        let documents: Vec<_> = numbers.map(|number| self.document(id(number))).collect();
        self.database.collection(name).insert_many(documents).await.unwrap();
    }

    /// Writes while `work` runs.
    pub(super) async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let is_done = std::cell::Cell::new(false);
        let write = async {
            for step in 0..MOST_STEPS {
                if is_done.get() && step >= FEWEST_STEPS {
                    break;
                }
                if let Err(error) = self.step(step).await {
                    assert!(is_passing_refusal(&error), "{}", error.kind);
                    // Outside a transaction there is nothing to abort.
                    let _ = self.session.abort_transaction().await;
                }
                if !is_done.get() {
                    tokio::time::sleep(Duration::from_millis(15)).await;
                }
            }
        };
        tokio::join!(Box::pin(work).inspect(|_| is_done.set(true)), Box::pin(write)).0
    }

    async fn step(&mut self, number: usize) -> Result<(), Error> {
        let at = self.random.usize(..SMALL.len());
        let (one, other) = (SMALL[at], SMALL[(at + 1) % SMALL.len()]);
        // Even the shortest run has a drop and a rename.
        let choice = match number {
            25 => 0,
            50 => 1,
            _ => self.random.u8(..150),
        };
        match choice {
            0 => self.database.collection::<Document>(one).drop().await.unwrap(),
            1 => rename(&self.database, one, other).await,
            2..17 => return self.transaction().await,
            _ => {
                let (name, id) = self.target();
                return self.write(name, id).await;
            }
        }
        create_with_images(&self.database, one).await;
        self.fill(one).await;
        Ok(())
    }

    /// Writes twice to one document and once to two others, and mostly commits.
    async fn transaction(&mut self) -> Result<(), Error> {
        self.session.start_transaction().await.unwrap();
        let twice = self.target();
        for (name, id) in [twice.clone(), self.target(), twice, self.target()] {
            self.write(name, id).await?;
        }
        match self.random.u8(..5) {
            0 => self.session.abort_transaction().await,
            _ => self.session.commit_transaction().await,
        }
    }

    fn target(&mut self) -> (&'static str, Bson) {
        let name = self.random.choice([LARGE, LARGE].into_iter().chain(SMALL).collect::<Vec<_>>());
        let name = name.unwrap();
        // Half of the writes go to a few documents, so that their deltas build on each other.
        let count = if self.random.bool() { 8 } else { id_count(name) };
        (name, id(self.random.u32(..count)))
    }

    async fn write(&mut self, name: &str, id: Bson) -> Result<(), Error> {
        let collection = self.database.collection::<Document>(name);
        let (mut new, change) = (self.document(id.clone()), self.change());
        let session = &mut self.session;
        let found = collection.find_one(doc! { "_id": &id }).session(&mut *session).await?;
        let Some(old) = found else {
            return collection.insert_one(new).session(session).await.map(drop);
        };
        let region = old.get_str("region").unwrap();
        let key = doc! { "_id": id, "region": region };
        match self.random.u8(..20) {
            0..2 => collection.delete_one(key).session(session).await.map(drop),
            2..4 => {
                new.insert("region", region);
                collection.replace_one(key, new).session(session).await.map(drop)
            }
            4..6 => {
                let away = doc! { "$set": { "region": if region == "eu" { "us" } else { "eu" } } };
                collection.update_one(key, away).session(session).await.map(drop)
            }
            _ => collection.update_one(key, change).session(session).await.map(drop),
        }
    }

    fn document(&mut self, id: Bson) -> Document {
        let n = self.random.i32(..);
        doc! {
            "_id": id,
            "region": if self.random.bool() { "eu" } else { "us" },
            "n": self.random.i32(0..100),
            "nested": { "a": { "b": n }, "c": "text" },
            "list": [1, 2, 3, 4, n],
            "lines": [{ "count": 1, "tags": ["x"] }, { "count": 2, "tags": [] }],
            "a": { "b": 0 },
            "a.b": 0,
            "digits": { "0": { "1": 0 }, "1": [0, 1, 2] },
        }
    }

    /// An update that is valid for a document after any other updates.
    fn change(&mut self) -> UpdateModifications {
        let (n, index) = (self.random.i32(..), self.random.u8(..7));
        let dotted = |value: Bson| {
            let field = doc! { "field": "a.b", "input": "$$ROOT", "value": value };
            vec![doc! { "$replaceWith": { "$setField": field } }]
        };
        let cut = |path: &str| doc! { "$slice": [format!("${path}"), 2] };
        let changes: Vec<UpdateModifications> = vec![
            doc! { "$inc": { "n": 1 } }.into(),
            doc! { "$inc": { "n": 3 }, "$set": { "nested.a.b": n } }.into(),
            doc! { "$unset": { "nested.a": 1 } }.into(),
            doc! { "$set": { "nested": { "c": n, "e": [n] } } }.into(),
            doc! { "$rename": { "nested.c": "nested.d" } }.into(),
            doc! { "$push": { "list": n } }.into(),
            doc! { "$pop": { "list": -1 } }.into(),
            doc! { "$set": { format!("list.{index}"): n } }.into(),
            doc! { "$unset": { format!("list.{index}"): 1 } }.into(),
            doc! { "$inc": { "lines.$[].count": 1 } }.into(),
            doc! { "$push": { "lines": { "count": 0, "tags": [] } } }.into(),
            doc! { "$push": { "lines.0.tags": n } }.into(),
            doc! { "$set": { "a.b": n } }.into(),
            doc! { "$set": { "digits.0.1": n, "digits.1.1": n } }.into(),
            doc! { "$unset": { "digits.0": 1 } }.into(),
            vec![doc! { "$set": { "list": cut("list"), "n": n % 100 } }].into(),
            vec![doc! { "$set": { "lines": cut("lines") } }].into(),
            vec![doc! { "$set": { "digits.1": cut("digits.1") } }].into(),
            dotted(n.into()).into(),
            dotted("$$REMOVE".into()).into(),
        ];
        self.random.choice(changes).unwrap()
    }
}

/// A router can refuse a transaction after a drop or a rename, and a move to another shard.
fn is_passing_refusal(error: &Error) -> bool {
    const WOULD_CHANGE_OWNING_SHARD: i32 = 283;
    match &*error.kind {
        ErrorKind::Write(WriteFailure::WriteError(it)) if it.code == WOULD_CHANGE_OWNING_SHARD => {
            true
        }
        _ => error.contains_label(TRANSIENT_TRANSACTION_ERROR),
    }
}

fn id_count(collection: &str) -> u32 {
    if collection == LARGE { 600 } else { 24 }
}

fn id(number: u32) -> Bson {
    match number % 7 {
        0 => number.cast_signed().into(),
        1 => format!("id-{number}").into(),
        2 => ObjectId::parse_str(format!("{number:024x}")).unwrap().into(),
        3 => (f64::from(number) + 0.5).into(),
        4 => doc! { "part": number.cast_signed(), "of": "x" }.into(),
        5 => DateTime::from_millis(i64::from(number) * 1000).into(),
        _ => Uuid::from_bytes(u128::from(number).to_be_bytes()).into(),
    }
}
