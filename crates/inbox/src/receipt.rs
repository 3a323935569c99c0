//! One receipt: its key, and how it is written and read in a transaction.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};
use dispatcher_mongo_link::check_write_errors;
use futures_util::TryStreamExt;
use mongodb::error::Error as DriverError;

use crate::access::Access;
use crate::fingerprint::Fingerprint;
use crate::limits::check_name;
use crate::transaction::Failure;
use crate::{Error, ErrorKind, Transaction};

#[derive(Clone)]
pub(crate) struct Receipt<'a> {
    consumer: &'a str,
    message_id: &'a str,
    pub(crate) fingerprint: Option<&'a Fingerprint>,
    /// The indexes of a commit's events that have no handler, in ascending order.
    pub(crate) unhandled: &'a [usize],
    /// Whether its key is stored as bytes, which no collation compares.
    is_binary: bool,
}

impl<'a> Receipt<'a> {
    pub(crate) fn new(consumer: &'a str, message_id: &'a str) -> Result<Self, Error> {
        if message_id.is_empty() {
            let text = "the message has no id, so it cannot be applied exactly once";
            let fix = "publish it with one";
            return Err(Error::new(ErrorKind::MissingMessageId, text).with_fix(fix));
        }
        check_name("message id", message_id)?;
        Ok(Self { consumer, message_id, fingerprint: None, unhandled: &[], is_binary: false })
    }

    /// Takes the binary key if it is in use, or if the collection's collation has given the plain
    /// key to another spelling.
    pub(crate) async fn choose_key(
        &mut self,
        access: &Access,
        transaction: &mut Transaction,
    ) -> Result<(), DriverError> {
        let plain = self.key(false);
        let receipts = transaction.collection::<Document>(access.name());
        let find = receipts.find(doc! { "_id": { "$in": [&plain, self.key(true)] } });
        let mut cursor = find.session(transaction.session()).await?;
        let found: Vec<Document> = cursor.stream(transaction.session()).try_collect().await?;
        let has_plain = found.iter().any(|it| it.get_document("_id").is_ok_and(|id| *id == plain));
        self.is_binary = !found.is_empty() && !has_plain;
        Ok(())
    }

    /// Compares this receipt with the stored one, and fails if that is for another message. Returns
    /// the events that had no handler then and have a handler now, and records them as applied.
    pub(crate) async fn check_duplicate(
        &self,
        access: &Access,
        transaction: &mut Transaction,
    ) -> Result<Vec<usize>, Failure> {
        let Some(fingerprint) = self.fingerprint else { return Ok(Vec::new()) };
        let receipts = transaction.collection::<Document>(access.name());
        let this = doc! { "_id": self.key(self.is_binary) };
        let stored = receipts.find_one(this.clone()).session(transaction.session()).await?;
        let stored = stored.unwrap_or_default();
        if let Ok(stored) = stored.get_document("fingerprint") {
            fingerprint.check(stored).map_err(Failure::Final)?;
        }

        let earlier = stored.get_array("passed_over").into_iter().flatten();
        let earlier = earlier.filter_map(|index| usize::try_from(index.as_i64()?).ok());
        let (still, due): (Vec<_>, Vec<_>) =
            earlier.partition(|index| self.unhandled.binary_search(index).is_ok());
        if !due.is_empty() {
            let update = doc! { "$set": { "passed_over": indexes(&still) } };
            receipts.update_one(this, update).session(transaction.session()).await?;
        }
        Ok(due)
    }

    fn key(&self, is_binary: bool) -> Document {
        let value = |text: &str| match is_binary {
            true => Bson::from(Binary { subtype: BinarySubtype::Generic, bytes: text.into() }),
            false => text.into(),
        };
        doc! { "consumer": value(self.consumer), "message_id": value(self.message_id) }
    }

    /// An insert would end the transaction at a duplicate. This leaves an old receipt as it is.
    fn upsert(&self, expiry: &Bson) -> Document {
        let format = if self.is_binary || self.fingerprint.is_some() { 2 } else { 1 };
        let mut fields = doc! {
            "format": { "$ifNull": ["$format", format] },
            "applied_at": { "$ifNull": ["$applied_at", "$$NOW"] },
            "expires_at": { "$cond": ["$applied_at", "$expires_at", expiry] },
        };
        let mut set_once = |field: &str, value: Bson| {
            let value =
                doc! { "$cond": ["$applied_at", format!("${field}"), { "$literal": value }] };
            fields.insert(field, value);
        };
        if let Some(Fingerprint(parts)) = self.fingerprint {
            set_once("fingerprint", parts.into());
        }
        if !self.unhandled.is_empty() {
            set_once("passed_over", indexes(self.unhandled));
        }
        doc! { "q": { "_id": self.key(self.is_binary) }, "u": [{ "$set": fields }], "upsert": true }
    }
}

/// Writes the receipts that are missing, and returns their positions.
pub(crate) async fn write(
    receipts: &[Receipt<'_>],
    expiry: &Bson,
    access: &Access,
    transaction: &mut Transaction,
) -> Result<Vec<usize>, DriverError> {
    let session = transaction.session();
    let upserts: Vec<_> = receipts.iter().map(|receipt| receipt.upsert(expiry)).collect();
    let command = doc! { "update": access.name(), "updates": upserts };
    let reply = access.database(&session.client()).run_command(command).session(session).await;
    let reply = reply.and_then(check_write_errors)?;

    let upserted = reply.get_array("upserted").into_iter().flatten();
    let position = |entry: &Bson| entry.as_document()?.get_i32("index").ok()?.try_into().ok();
    Ok(upserted.filter_map(position).collect())
}

fn indexes(indexes: &[usize]) -> Bson {
    indexes.iter().map(|&index| index as i64).collect()
}
