//! Single entries, looked up beside the tail.

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::codes::CURSOR_OVERTAKEN;
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink};

use crate::entry::Target;

#[derive(Debug)]
pub(crate) struct Oplog(Cursor);

impl Oplog {
    pub(crate) fn new(link: &MongoLink) -> Self {
        Self(Cursor::oplog(link))
    }

    /// The newest entry's time and term, once a tail can see it and all before it.
    pub(crate) async fn newest(&mut self) -> Result<(Timestamp, Option<i64>), Fault> {
        let time = self.0.newest_oplog_time().await.map_err(fault)?;
        // Entries are not committed in order. Reading backwards skips the holes, while
        // reading forwards waits until they are filled.
        let entry = self.first(doc! { "filter": { "ts": time }, "projection": { "t": 1 } }).await?;
        let entry = entry.ok_or_else(|| {
            Fault::transient("the newest oplog entry has gone; the primary may have changed")
        })?;
        Ok((time, entry.get_i64("t").ok()))
    }

    /// The times of a transaction's earlier entries that touch `target`, newest first.
    pub(crate) async fn transaction_parts(
        &mut self,
        target: &Target,
        last: Timestamp,
    ) -> Result<Vec<Timestamp>, Fault> {
        let (mut times, mut next) = (Vec::new(), Some(last));
        while let Some(time) = next {
            let entry = self.entry(time, target.part_projection()).await?;
            let Some(part) = target.parse_part(&entry).map_err(unreadable)? else {
                break;
            };
            times.extend(part.has_inserts.then_some(time));
            next = part.previous.filter(|previous| *previous < time);
        }
        Ok(times)
    }

    /// An entry of a transaction.
    pub(crate) async fn entry(
        &mut self,
        time: Timestamp,
        projection: Document,
    ) -> Result<RawDocumentBuf, Fault> {
        let entry = self.first(doc! { "filter": { "ts": time }, "projection": projection }).await?;
        entry.ok_or_else(|| {
            Fault::position_lost("the start of a transaction has fallen off the oplog")
        })
    }

    async fn first(&mut self, options: Document) -> Result<Option<RawDocumentBuf>, Fault> {
        self.0.find_one_in_oplog(options).await.map_err(fault)
    }
}

pub(crate) fn fault(error: LinkError) -> Fault {
    match error.code() {
        Some(CURSOR_OVERTAKEN) => {
            Fault::position_lost("MongoDB removed oplog entries before the feed had read them")
        }
        _ => error.needing("the action find on local.oplog.rs").into_read_fault(),
    }
}

/// The server would send the same entry at each attempt.
pub(crate) fn unreadable(why: bson::error::Error) -> Fault {
    Fault::from(LinkError::unreadable("read the oplog", &why))
        .with_class(FaultClass::Fatal)
        .with_fix("set watch_mode = \"changeStream\", or pass --watch-mode changeStream")
        .with_summary("the oplog has an entry that cannot be read")
}
