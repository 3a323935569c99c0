//! What one oplog entry means for one collection.

use bson::error::Result;
use bson::{Document, RawDocument, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::CollectionId;
use dispatcher_core::uuid::Uuid;
use dispatcher_mongo_link::oplog_operations;

const NO_TIME: Timestamp = Timestamp { time: 0, increment: 0 };

/// The watched collection, under the names that the oplog has for it.
#[derive(Debug)]
pub(crate) struct Target {
    collection: String,
    pub(crate) namespace: String,
    /// The namespace of commands on its database.
    commands: String,
}

/// What one entry does to the watched collection.
#[derive(Debug, PartialEq)]
pub(crate) struct ParsedEntry {
    pub(crate) time: Timestamp,
    pub(crate) term: Option<i64>,
    /// The last of the earlier entries that take effect with this one, if it may end a transaction.
    pub(crate) previous: Option<Timestamp>,
    pub(crate) inserts: Vec<RawDocumentBuf>,
    pub(crate) ending: Option<CollectionEnd>,
}

/// How the collection lost its name.
#[derive(Debug, PartialEq)]
pub(crate) enum CollectionEnd {
    /// The command of this name dropped it, or renamed it.
    Gone(&'static str),
    /// Another collection was renamed to it.
    Replaced,
}

/// An earlier entry of a transaction, as [`Target::part_projection`] shows it.
#[derive(Debug, PartialEq)]
pub(crate) struct TransactionPart {
    pub(crate) previous: Option<Timestamp>,
    pub(crate) has_inserts: bool,
}

/// An entry's common fields, found in one pass, since each lookup by name starts at the top.
#[derive(Default)]
struct Operation<'a> {
    time: Option<Timestamp>,
    term: Option<i64>,
    kind: Option<&'a str>,
    namespace: Option<&'a str>,
    object: Option<&'a RawDocument>,
    /// A chunk that moves between shards holds old commits.
    is_migration: bool,
}

impl Target {
    pub(crate) fn new(database: &str, collection: &str) -> Self {
        Self {
            collection: collection.to_owned(),
            namespace: format!("{database}.{collection}"),
            commands: format!("{database}.$cmd"),
        }
    }

    /// Matches the entry at `start`, and each later one that can mean something.
    pub(crate) fn filter(&self, start: Timestamp) -> Document {
        let Self { collection, namespace, commands } = self;
        let commands = doc! {
            "op": "c",
            "$or": [
                { "o.applyOps.ns": namespace },
                // The last entry of a long transaction may hold nothing of ours.
                { "o.applyOps": { "$exists": true }, "prevOpTime.ts": { "$gt": NO_TIME }, "multiOpType": { "$ne": 1 } },
                { "o.commitTransaction": { "$exists": true } },
                { "ns": commands, "o.drop": collection },
                { "ns": commands, "o.dropDatabase": { "$exists": true } },
                { "o.renameCollection": namespace },
                { "o.to": namespace },
            ],
            "o.partialTxn": { "$ne": true },
            "o.prepare": { "$ne": true },
        };
        doc! { "ts": { "$gte": start }, "$or": [{ "op": "i", "ns": namespace }, commands, { "ts": start }] }
    }

    /// Leaves out the operations, which can be 16 MiB of writes to other collections.
    pub(crate) fn part_projection(&self) -> Document {
        doc! { "prevOpTime": 1, "o.partialTxn": 1, "o.prepare": 1, "o.applyOps.ns": 1 }
    }

    pub(crate) fn parse(&self, entry: &RawDocument) -> Result<ParsedEntry> {
        let operation = Operation::of(entry)?;
        let time = operation.time.map_or_else(|| entry.get_timestamp("ts"), Ok)?;
        let mut parsed = ParsedEntry {
            time,
            term: operation.term,
            previous: None,
            inserts: Vec::new(),
            ending: None,
        };
        if operation.kind != Some("c") {
            parsed.inserts.extend(self.inserted(entry, &operation)?);
            return Ok(parsed);
        }
        let command = entry.get_document("o")?;
        if awaits_commit(command) {
            return Ok(parsed);
        }
        let has = |name| command.get(name).is_ok_and(|value| value.is_some());
        let is = |name, text: &str| command.get_str(name).is_ok_and(|value| value == text);
        // A retryable batch of inserts also points back, to entries that were already read.
        let is_batch = entry.get_i32("multiOpType").is_ok_and(|kind| kind == 1);
        if has("commitTransaction") || has("applyOps") && !is_batch {
            parsed.previous = previous(entry).filter(|previous| *previous < time);
        }
        parsed.inserts = self.applied(entry)?;
        let in_database = operation.namespace == Some(&self.commands);
        parsed.ending = [
            (CollectionEnd::Gone("drop"), in_database && is("drop", &self.collection)),
            (CollectionEnd::Gone("dropDatabase"), in_database && has("dropDatabase")),
            (CollectionEnd::Gone("rename"), is("renameCollection", &self.namespace)),
            (CollectionEnd::Replaced, is("to", &self.namespace)),
        ]
        .into_iter()
        .find_map(|(ending, happened)| happened.then_some(ending));
        Ok(parsed)
    }

    /// The commit, time and term of an entry that is one insert into the collection.
    pub(crate) fn plain_insert<'a>(
        &self,
        entry: &'a RawDocument,
    ) -> Option<(&'a RawDocument, Timestamp, Option<i64>)> {
        let operation = Operation::of(entry).ok().filter(|operation| self.inserts(operation))?;
        Some((operation.object?, operation.time?, operation.term))
    }

    /// `None` if the entry took effect by itself, and so belongs to no later one.
    pub(crate) fn parse_part(&self, entry: &RawDocument) -> Result<Option<TransactionPart>> {
        let command = entry.get_document("o")?;
        if !awaits_commit(command) {
            return Ok(None);
        }
        let mut has_inserts = false;
        for operation in command.get_array("applyOps")? {
            has_inserts |=
                operation?.as_document().is_some_and(|operation| self.is_ours(operation));
        }
        Ok(Some(TransactionPart { previous: previous(entry), has_inserts }))
    }

    /// The documents that an `applyOps` entry inserts.
    pub(crate) fn applied(&self, entry: &RawDocument) -> Result<Vec<RawDocumentBuf>> {
        let mut inserts = Vec::new();
        let operations =
            entry.get_document("o")?.get("applyOps")?.and_then(|operations| operations.as_array());
        let is_migration = Operation::of(entry)?.is_migration;
        for operation in operations.filter(|_| !is_migration).into_iter().flatten() {
            if let Some(operation) = operation?.as_document() {
                inserts.extend(self.inserted(operation, &Operation::of(operation)?)?);
            }
        }
        Ok(inserts)
    }

    /// Whether an entry deletes from the collection.
    pub(crate) fn deletes(&self, entry: &RawDocument) -> bool {
        oplog_operations(entry).any(|operation| {
            self.is_ours(operation) && operation.get_str("op").is_ok_and(|kind| kind == "d")
        })
    }

    /// The collection's id, from an entry that inserts into it.
    pub(crate) fn collection_id(&self, entry: &RawDocument) -> CollectionId {
        let ours = oplog_operations(entry).find(|operation| self.is_ours(operation));
        let uuid = ours.and_then(|ours| Uuid::from_slice(ours.get_binary("ui").ok()?.bytes).ok());
        uuid.map_or(CollectionId::Unknown, |uuid| CollectionId::Known { uuid })
    }

    /// A field that `operation` lacks is looked up in `raw`, for the error that names it.
    fn inserted(
        &self,
        raw: &RawDocument,
        operation: &Operation<'_>,
    ) -> Result<Option<RawDocumentBuf>> {
        operation.kind.map_or_else(|| raw.get_str("op"), Ok)?;
        if !self.inserts(operation) {
            return Ok(None);
        }
        Ok(Some(operation.object.map_or_else(|| raw.get_document("o"), Ok)?.to_owned()))
    }

    fn inserts(&self, operation: &Operation<'_>) -> bool {
        operation.kind == Some("i")
            && operation.namespace == Some(&self.namespace)
            && !operation.is_migration
    }

    fn is_ours(&self, operation: &RawDocument) -> bool {
        operation.get_str("ns").is_ok_and(|namespace| namespace == self.namespace)
    }
}

impl<'a> Operation<'a> {
    fn of(entry: &'a RawDocument) -> Result<Self> {
        let mut operation = Self::default();
        for field in entry.iter_elements() {
            let field = field?;
            match field.key().as_str() {
                "ts" => operation.time = field.value()?.as_timestamp(),
                "t" => operation.term = field.value()?.as_i64(),
                "op" => operation.kind = field.value()?.as_str(),
                "ns" => operation.namespace = field.value()?.as_str(),
                "o" => operation.object = field.value()?.as_document(),
                "fromMigrate" => operation.is_migration = field.value()?.as_bool() == Some(true),
                _ => {}
            }
        }
        Ok(operation)
    }
}

fn awaits_commit(command: &RawDocument) -> bool {
    ["partialTxn", "prepare"].into_iter().any(|flag| command.get_bool(flag).unwrap_or(false))
}

fn previous(entry: &RawDocument) -> Option<Timestamp> {
    entry
        .get_document("prevOpTime")
        .and_then(|previous| previous.get_timestamp("ts"))
        .ok()
        .filter(|time| *time != NO_TIME)
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;
    use dispatcher_testkit::Mutator;

    use super::*;

    const EARLIER: Timestamp = Timestamp { time: 5, increment: 1 };

    fn parsed(mut entry: Document) -> ParsedEntry {
        entry.insert("ts", Timestamp { time: 9, increment: 1 });
        Target::new("shop", "commits").parse(&RawDocumentBuf::try_from(&entry).unwrap()).unwrap()
    }

    fn insert(namespace: &str) -> Document {
        doc! { "op": "i", "ns": namespace, "o": { "_id": 1 } }
    }

    fn applying(command: Document) -> Document {
        doc! { "op": "c", "ns": "admin.$cmd", "o": command, "prevOpTime": { "ts": EARLIER } }
    }

    #[test]
    fn only_our_own_inserts_count() {
        let mut moved = insert("shop.commits");
        moved.insert("fromMigrate", true);
        let update = doc! { "op": "u", "ns": "shop.commits", "o": { "_id": 1 } };
        let operations = [insert("shop.commits2"), moved.clone(), update, insert("shop.commits")];
        assert_eq!(
            parsed(applying(doc! { "applyOps": operations.to_vec() })).inserts,
            [rawdoc! { "_id": 1 }]
        );
        assert!(parsed(moved).inserts.is_empty());
    }

    #[test]
    fn a_transaction_counts_only_at_its_commit() {
        for flag in ["partialTxn", "prepare"] {
            let early = parsed(applying(doc! { "applyOps": [insert("shop.commits")], flag: true }));
            assert_eq!((early.inserts.len(), early.previous), (0, None));
        }
        assert_eq!(parsed(applying(doc! { "abortTransaction": 1 })).previous, None);
        assert_eq!(parsed(applying(doc! { "commitTransaction": 1 })).previous, Some(EARLIER));
    }

    #[test]
    fn a_batched_insert_is_no_transaction() {
        let mut entry = applying(doc! { "applyOps": [insert("shop.commits")] });
        entry.insert("multiOpType", 1);
        let batch = parsed(entry);
        assert_eq!((batch.inserts.len(), batch.previous), (1, None));
    }

    #[test]
    fn a_damaged_entry_is_an_error_or_gives_only_documents_that_it_holds() {
        let at = |time| Timestamp { time, increment: 1 };
        let insert = doc! { "op": "i", "ns": "shop.commits", "o": { "_id": 1 }, "ts": at(9) };
        let commands = [
            doc! { "applyOps": [&insert, &insert] },
            doc! { "applyOps": [&insert], "partialTxn": true },
            doc! { "commitTransaction": 1 },
            doc! { "renameCollection": "shop.commits", "to": "shop.old" },
        ];
        let entries = commands.map(|command| {
            doc! { "op": "c", "ns": "admin.$cmd", "o": command, "ts": at(9), "prevOpTime": { "ts": at(8) } }
        });
        let (target, mut mutator) = (Target::new("shop", "commits"), Mutator::new(1));
        let (mut inserts, mut parts, mut errors) = (0, 0, 0);
        for (round, original) in entries.iter().chain([&insert]).cycle().take(10_000).enumerate() {
            let entry = match round % 2 {
                0 => mutator.raw_document(&original.to_vec().unwrap()),
                _ => RawDocumentBuf::try_from(&mutator.document(original)).unwrap(),
            };
            parts += usize::from(target.parse_part(&entry).is_ok_and(|part| part.is_some()));
            let Ok(parsed) = target.parse(&entry) else {
                errors += 1;
                continue;
            };
            // A transaction that pointed at itself would be followed for ever.
            assert!(parsed.previous.is_none_or(|previous| previous < parsed.time));
            for document in parsed.inserts.iter().map(|document| document.as_bytes()) {
                assert!(entry.as_bytes().windows(document.len()).any(|part| part == document));
                inserts += 1;
            }
        }
        assert!(inserts > 100 && parts > 100 && errors > 100, "{inserts}, {parts}, {errors}");
    }
}
