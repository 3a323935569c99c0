//! The insert into the outbox collection.

use bson::RawDocumentBuf;
use mongodb::error::ErrorKind as DriverErrorKind;
use mongodb::options::WriteConcern;
use mongodb::{ClientSession, Database};

use crate::{Error, Event};

/// The name of an outbox collection. It holds no connection, because each call of [`Self::emit`]
/// uses the client of the session that it is given.
#[derive(Clone, Debug)]
pub struct Outbox {
    database: String,
    collection: String,
}

impl Outbox {
    /// The collection `outbox` of `database`.
    pub fn new(database: &Database) -> Self {
        Self::named(database.name(), "outbox")
    }

    /// Any collection of any database.
    pub fn named(database: impl Into<String>, collection: impl Into<String>) -> Self {
        Self { database: database.into(), collection: collection.into() }
    }

    /// Inserts `event` in the session's open transaction, and returns the id that its message will
    /// have. The event is published only once the transaction has committed.
    ///
    /// Return an error with `?`, so that the transaction is aborted or run again. A refused event
    /// does not abort the transaction by itself.
    ///
    /// The insert creates the collection if it is missing, which MongoDB does not allow in a
    /// transaction that writes to several shards. On a sharded cluster, create it beforehand.
    pub async fn emit(&self, session: &mut ClientSession, event: Event) -> Result<String, Error> {
        let (id, document) = event.into_document()?;
        require_transaction(session).await?;
        // The driver refuses a session of another client, and the inbox may replace its client.
        let database = session.client().database(&self.database);
        let outbox = database.collection::<RawDocumentBuf>(&self.collection);
        outbox.insert_one(document).session(session).await.map_err(Error::driver)?;
        Ok(id)
    }
}

/// The driver keeps a session's state private, but shows it when it refuses to start a transaction.
/// It checks for an open transaction first, with no I/O. If there is none, it refuses the
/// unacknowledged write concern, so no transaction is started in either case.
async fn require_transaction(session: &mut ClientSession) -> Result<(), Error> {
    let Err(error) = session.start_transaction().write_concern(WriteConcern::nodes(0)).await else {
        session.abort_transaction().await.map_err(Error::driver)?;
        return Err(Error::no_transaction());
    };
    match &*error.kind {
        DriverErrorKind::Transaction { message, .. } if message.contains("already in progress") => {
            Ok(())
        }
        DriverErrorKind::Transaction { .. } => Err(Error::no_transaction()),
        _ => Err(Error::driver(error)),
    }
}
