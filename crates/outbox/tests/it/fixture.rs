//! A database for one test, in which the outbox collection does not exist yet.

use bson::{Document, doc};
use dispatcher_outbox::{Error, Event, Outbox};
use dispatcher_testkit::Mongo;
use futures_util::TryStreamExt;
use mongodb::{ClientSession, Database};

pub(crate) struct Shop {
    pub(crate) database: Database,
    pub(crate) outbox: Outbox,
}

impl Shop {
    pub(crate) async fn new() -> Self {
        Self::on(Mongo::shared().await).await
    }

    pub(crate) async fn on(mongo: &Mongo) -> Self {
        let database = mongo.database("outbox").await;
        Self { outbox: Outbox::new(&database), database }
    }

    pub(crate) async fn session(&self) -> ClientSession {
        self.database.client().start_session().await.unwrap()
    }

    /// Emits in a transaction of its own, which is committed even if the event is refused.
    pub(crate) async fn emit(&self, event: Event) -> Result<String, Error> {
        let mut session = self.session().await;
        let run = session.start_transaction().and_run2(async |session| {
            match self.outbox.emit(session, event.clone()).await {
                Err(error) if error.kind() == dispatcher_outbox::ErrorKind::Database => {
                    Err(error.into())
                }
                outcome => Ok(outcome),
            }
        });
        run.await.unwrap()
    }

    /// The committed documents, in the order of `insertedAt`.
    pub(crate) async fn stored(&self) -> Vec<Document> {
        let outbox = self.database.collection("outbox");
        let found = outbox.find(doc! {}).sort(doc! { "insertedAt": 1 }).await.unwrap();
        found.try_collect().await.unwrap()
    }
}

pub(crate) fn with_payload(payload: &impl serde::Serialize) -> Event {
    Event::new("order", "order-7", "order.placed", payload)
}

pub(crate) fn placed() -> Event {
    with_payload(&doc! { "total": 30 })
}
