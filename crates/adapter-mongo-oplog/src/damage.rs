//! Seeded damage to oplog entries.

use bson::{RawDocumentBuf, Timestamp, doc};
use dispatcher_testkit::Mutator;

use crate::entry::Target;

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
    let (mut inserts, mut links, mut errors) = (0, 0, 0);
    for (round, original) in entries.iter().chain([&insert]).cycle().take(10_000).enumerate() {
        let entry = match round % 2 {
            0 => mutator.raw_document(&original.to_vec().unwrap()),
            _ => RawDocumentBuf::try_from(&mutator.document(original)).unwrap(),
        };
        links += usize::from(target.link(&entry).is_ok_and(|link| link.is_some()));
        let Ok(meaning) = target.meaning(&entry) else {
            errors += 1;
            continue;
        };
        // A transaction that pointed at itself would be followed for ever.
        assert!(meaning.previous.is_none_or(|previous| previous < meaning.time));
        for document in meaning.inserts.iter().map(|document| document.as_bytes()) {
            assert!(entry.as_bytes().windows(document.len()).any(|part| part == document));
            inserts += 1;
        }
    }
    assert!(inserts > 100 && links > 100 && errors > 100, "{inserts}, {links}, {errors}");
}
