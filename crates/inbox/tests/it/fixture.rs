//! A database for one test, and the Go package's writes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Document, doc};
use dispatcher_inbox::{
    Checkpoints, Claim, EffectError, MessageStore, Receipts, SequenceId, Transaction,
};
use dispatcher_testkit::{Mongo, eventually, eventually_within, unique};
use futures_util::StreamExt;
use mongodb::event::EventHandler;
use mongodb::event::command::CommandEvent;
use mongodb::options::ClientOptions;
use mongodb::{Client, Collection, Database};

pub(crate) const EVENT: &str = "orders";
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
/// The server ends a transaction by itself after 60 s, which must not be what lets a test pass.
pub(crate) const WELL_WITHIN_LOCK_LIFETIME: Duration = Duration::from_secs(40);

pub(crate) struct Inbox {
    pub(crate) database: Database,
    pub(crate) store: MessageStore,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) receipts: Receipts,
    pub(crate) messages: Collection<Document>,
    commands: Arc<Mutex<Vec<Document>>>,
}

impl Inbox {
    pub(crate) async fn new() -> Self {
        Self::at(&Mongo::shared().await.uri()).await
    }

    pub(crate) async fn at(uri: &str) -> Self {
        let commands = Arc::<Mutex<Vec<Document>>>::default();
        let log = Arc::clone(&commands);
        let name = unique("inbox");
        let mut options = ClientOptions::parse(uri).await.unwrap();
        options.app_name = Some(name.clone());
        options.command_event_handler = Some(EventHandler::callback(move |event| {
            if let CommandEvent::Started(event) = event {
                log.lock().unwrap().push(event.command);
            }
        }));
        let client = Client::with_options(options).unwrap();
        let database = client.database(&name);
        Self {
            store: MessageStore::new(client.clone(), &name, "messages"),
            checkpoints: Checkpoints::new(client.clone(), &name, "checkpoints"),
            receipts: Receipts::new(client, &name, "receipts"),
            messages: database.collection("messages"),
            database,
            commands,
        }
    }

    /// The commands that the client has sent since the last call.
    pub(crate) fn take_commands(&self) -> Vec<Document> {
        std::mem::take(&mut self.commands.lock().unwrap())
    }

    /// How many commands of this name the client has sent.
    pub(crate) fn sent(&self, name: &str) -> usize {
        self.commands.lock().unwrap().iter().filter(|command| command.contains_key(name)).count()
    }

    pub(crate) async fn append(&self, text: &str) -> SequenceId {
        self.store.append(EVENT, text.as_bytes()).await.unwrap()
    }

    /// Appends as `writer` would.
    pub(crate) async fn append_as(&self, writer: Writer, text: &str) -> SequenceId {
        match writer {
            Writer::Ours => self.append(text).await,
            Writer::Go => self.insert(go_message(text)).await,
        }
    }

    pub(crate) async fn insert(&self, message: Document) -> SequenceId {
        let id = self.messages.insert_one(message).await.unwrap().inserted_id;
        id.as_object_id().unwrap().to_hex().parse().unwrap()
    }

    /// On a busy server a sweep can give up, which puts off a message that has come due.
    pub(crate) async fn claim(&self) -> Claim {
        eventually("a message", async || self.store.fetch(EVENT).await.unwrap()).await
    }

    pub(crate) async fn assert_none_due(&self) {
        let claim = self.store.fetch(EVENT).await.unwrap();
        assert!(claim.is_none(), "{claim:?}");
    }

    pub(crate) async fn stored(&self, id: SequenceId) -> Document {
        self.messages.find_one(by_id(id)).await.unwrap().unwrap()
    }

    pub(crate) async fn status(&self, id: SequenceId) -> String {
        self.stored(id).await.get_str("status").unwrap().to_owned()
    }

    pub(crate) async fn set(&self, id: SequenceId, fields: Document) {
        self.messages.update_one(by_id(id), doc! { "$set": fields }).await.unwrap();
    }

    /// Ends a claim as time would, by making it an hour older.
    pub(crate) async fn expire(&self, id: SequenceId) {
        self.set(id, doc! { "inflight_at": ago(HOUR) }).await;
    }

    /// What [`count`] has added up under `key`.
    pub(crate) async fn counted(&self, key: &str) -> i32 {
        let counts = self.database.collection::<Document>("counts");
        counts
            .find_one(doc! { "_id": key })
            .await
            .unwrap()
            .map_or(0, |counter| counter.get_i32("n").unwrap())
    }
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Writer {
    Ours,
    Go,
}

pub(crate) const WRITERS: [Writer; 2] = [Writer::Ours, Writer::Go];

/// What the Go package's `Append` inserts.
pub(crate) fn go_message(text: &str) -> Document {
    doc! {
        "_id": ObjectId::new(),
        "event_name": EVENT,
        "data": Binary { subtype: BinarySubtype::Generic, bytes: text.into() },
        "status": "pending",
        "timestamp": DateTime::now(),
        "retry_count": 0,
    }
}

pub(crate) fn with(mut document: Document, fields: Document) -> Document {
    document.extend(fields);
    document
}

pub(crate) fn by_id(id: SequenceId) -> Document {
    doc! { "_id": ObjectId::parse_str(id.to_string()).unwrap() }
}

pub(crate) fn ago(time: Duration) -> DateTime {
    (std::time::SystemTime::now() - time).into()
}

pub(crate) fn text(claim: &Claim) -> &str {
    str::from_utf8(&claim.message().data).unwrap()
}

/// An effect that shows how often it was committed.
pub(crate) async fn count(mut transaction: Transaction, key: &str) -> Result<(), EffectError> {
    Ok(add(&mut transaction, key).await?)
}

pub(crate) async fn add(transaction: &mut Transaction, key: &str) -> mongodb::error::Result<()> {
    let counts = transaction.collection::<Document>("counts");
    let add = counts.update_one(doc! { "_id": key }, doc! { "$inc": { "n": 1 } }).upsert(true);
    add.session(transaction.session()).await?;
    Ok(())
}

/// How many operations and idle sessions match `filter`.
pub(crate) async fn operations(mongo: &Mongo, filter: Document) -> usize {
    let pipeline = [doc! { "$currentOp": { "allUsers": true } }, doc! { "$match": filter }];
    let admin = mongo.client().await.database("admin");
    admin.aggregate(pipeline).await.unwrap().count().await
}

/// How many transactions are open for the client whose `appName` is `app`.
pub(crate) async fn open_transactions(mongo: &Mongo, app: &str) -> usize {
    operations(mongo, doc! { "appName": app, "transaction": { "$exists": true } }).await
}

pub(crate) async fn wait_until_unlocked(mongo: &Mongo, app: &str) {
    let is_unlocked = async || open_transactions(mongo, app).await == 0;
    eventually_within(WELL_WITHIN_LOCK_LIFETIME, "the transaction's end", is_unlocked).await;
}
