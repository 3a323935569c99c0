//! One query of an outbox's scan, from where the scan has come to where it ends.

use bson::{Bson, Document, RawDocument, doc};
use dispatcher_core::{DocumentId, Fault, StorageOrder};
use dispatcher_mongo_link::Cursor;
use serde::{Deserialize, Serialize};

use super::records::{self, Stored, split_record_id, value_at};
use crate::collection::Collection;
use crate::commit::queryable;
use crate::index::{Index, index_keys};

/// A longer value is not kept, since every save would repeat it.
const MAX_VALUE_BYTES: usize = 4096;

/// A scan's progress, as a checkpoint stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Progress {
    /// The fields of the index that the scan follows. With none, it follows the storage order.
    pub(super) order_by: Vec<String>,
    /// The election term that the record ids belong to.
    pub(super) term: Option<i64>,
    /// The last document that was read.
    pub(super) last: Place,
    /// The highest value of the first field and the highest record id, when the scan began.
    pub(super) end: Place,
    /// It is `false` if that snapshot had been discarded by then.
    pub(super) is_end_of_first_snapshot: bool,
    /// What the scan has found out itself. The evidence can leave the oplog before the scan ends.
    pub(super) storage_order: Option<StorageOrder>,
}

/// A place in a scan. By default it is no bound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Place {
    /// The values of the index's fields, up to the first that is missing or too long.
    pub(super) values: Vec<DocumentId>,
    pub(super) record: Option<i64>,
}

impl Place {
    pub(super) fn of(document: &RawDocument, order_by: &[String], record: Option<i64>) -> Self {
        let values =
            order_by.iter().map_while(|path| value_at(document, path).map(DocumentId::new));
        Self {
            values: values.take_while(|value| value.size() <= MAX_VALUE_BYTES).collect(),
            record,
        }
    }
}

#[derive(Debug)]
pub(super) struct Query {
    options: Document,
    cursor: Cursor,
    has_begun: bool,
    /// The documents up to this record were delivered before the scan.
    floor: i64,
    /// The progress when the query was made.
    from: Progress,
}

impl Query {
    /// `newest` is the highest record id, or `None` if the collection has none.
    pub(super) async fn new(
        outbox: &mut Collection,
        from: Progress,
        floor: i64,
        newest: Option<i64>,
    ) -> Result<Self, Fault> {
        let mut options = match from.order_by.first() {
            None => {
                let start = floor.max(from.last.record.unwrap_or(0));
                records::resume_options(outbox, start, newest.unwrap_or(0)).await?
            }
            Some(path) => {
                let mut lowest = Vec::from_iter(from.last.values.iter().map_while(queryable));
                if let Some(newest) = newest.filter(|_| lowest.is_empty() && floor > 0) {
                    lowest.extend(records::lowest_of_newest(outbox, path, newest - floor).await?);
                }
                index_options(&from.order_by, lowest, from.end.values.first().and_then(queryable))
            }
        };
        options.insert("showRecordId", newest.is_some());
        Ok(Self { options, cursor: outbox.cursor(), has_begun: false, floor, from })
    }

    /// The same query, from its start.
    pub(super) fn again(&self, outbox: &Collection) -> Self {
        let (options, from) = (self.options.clone(), self.from.clone());
        Self { options, cursor: outbox.cursor(), has_begun: false, floor: self.floor, from }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_begun && !self.cursor.is_open()
    }

    /// The next documents that are within the query's bounds.
    pub(super) async fn next_page(
        &mut self,
        outbox: &mut Collection,
        max_bytes: usize,
    ) -> Result<Vec<Stored>, Fault> {
        let batch = if std::mem::replace(&mut self.has_begun, true) {
            outbox.more(&mut self.cursor, max_bytes).await?
        } else {
            outbox.open(&mut self.cursor, Index::Oldest, self.options.clone()).await?
        };
        let has_record_ids = self.options.get_bool("showRecordId").unwrap_or(false);
        let split =
            |document| if has_record_ids { split_record_id(document) } else { (document, None) };
        let mut page = Vec::from_iter(batch.into_iter().map(split));
        let is_too_new = |id: i64| self.from.end.record.is_some_and(|end| id > end);
        if self.from.order_by.is_empty()
            && page.last().and_then(|(_, id)| *id).is_some_and(is_too_new)
        {
            self.cursor.close();
        }
        page.retain(|(document, id)| {
            id.is_none_or(|id| id > self.floor && !is_too_new(id) && !self.was_given(document, id))
        });
        Ok(page)
    }

    /// An index lists the documents that have the same values by their record ids.
    fn was_given(&self, document: &RawDocument, id: i64) -> bool {
        let Progress { order_by, last, .. } = &self.from;
        last.record.is_some_and(|last| id <= last)
            && last.values.len() == order_by.len()
            && Place::of(document, order_by, None).values == last.values
    }
}

/// Unlike `$gte` and `$lte` in a filter, `min` and `$expr` compare values of different types.
fn index_options(paths: &[String], lowest: Vec<Bson>, highest: Option<Bson>) -> Document {
    let mut options = doc! { "hint": index_keys(paths, 1), "sort": index_keys(paths, 1) };
    if !lowest.is_empty() {
        let values = lowest.into_iter().chain(std::iter::repeat(Bson::MinKey));
        options.insert("min", Document::from_iter(paths.iter().cloned().zip(values)));
    }
    if let Some((path, highest)) = paths.first().zip(highest) {
        let is_within = doc! { "$lte": [format!("${path}"), { "$literal": highest }] };
        options.insert("filter", doc! { "$expr": is_within });
    }
    options
}

#[cfg(test)]
mod tests {
    use dispatcher_core::{History, Scan};
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_form_of_an_outboxs_progress_opens_whole() {
        let order = json!({ "kind": "sinceTerm", "term": 3 });
        let place = json!({ "values": ["0e000000105f6964000300000000"], "record": 7 });
        let stored = json!({
            "orderBy": ["version"], "term": 3, "last": place, "end": place,
            "isEndOfFirstSnapshot": true, "storageOrder": order,
        });
        let scan: Scan = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(json!(scan.state::<Progress>().unwrap()), stored);

        let stored = json!({ "storageOrder": { "kind": "restored" }, "deletesOnInsert": true });
        let history: History = serde_json::from_value(stored).unwrap();
        assert_eq!(history.storage_order, Some(StorageOrder::Restored));
        assert!(history.deletes_on_insert);
    }
}
