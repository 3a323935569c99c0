//! Seeded damage to checkpoints.

use bson::{DateTime, Document, Timestamp, doc};
use dispatcher_core::ResumeState;
use dispatcher_testkit::Mutator;

use crate::checkpoint::{FORMAT, Refusal, Stored};
use crate::node::mirror;

const TOKEN: &str = "01a2ab25-b0ba-731c-9a25-e28ed2588c0a";

fn read(document: Document) -> Result<Option<ResumeState>, Refusal> {
    Stored { document, now: DateTime::MIN }.state(None)
}

fn originals() -> [Document; 5] {
    let (ts, updated) = (Timestamp { time: 5, increment: 1 }, DateTime::from_millis(9000));
    let replay = doc! {
        "phase": "replay",
        "boundary": { "time": { "seconds": 5, "increment": 1 }, "point": { "kind": "entry", "term": 2 } },
        "since": 77,
        "scan": { "ceiling": TOKEN, "cursor": { "by": "token", "token": TOKEN } },
    };
    let state = doc! { "format": 1, "version": { "epoch": 1, "revision": 2 }, "progress": replay };
    [
        serde_json::from_str(include_str!("../tests/it/checkpoint-1.json")).unwrap(),
        serde_json::from_str(include_str!("../tests/it/checkpoint-2.json")).unwrap(),
        doc! { "lastCommitToken": TOKEN, "dispatcherd": { "format": 1, "state": state } },
        doc! { "changeStreamToken": { "ts": ts }, "lastCommitToken": TOKEN, "updatedAt": updated },
        doc! { "version": 1, "primary": { "kind": "oplog", "ts": ts }, "recovery": { "lower": TOKEN } },
    ]
}

#[test]
fn a_damaged_checkpoint_is_refused_or_gives_a_state_that_can_be_saved_and_read_again() {
    let mut mutator = Mutator::new(1);
    let (mut accepted, mut refused) = (0, 0);
    for original in originals().iter().cycle().take(8000) {
        match read(mutator.document(original)) {
            Ok(Some(state)) => {
                let (position, last_token) = mirror(&state);
                let ours = bson::serialize_to_bson(&state).unwrap();
                let saved = doc! {
                    "changeStreamToken": position,
                    "lastCommitToken": last_token,
                    "dispatcherd": { "format": FORMAT, "state": ours },
                };
                assert_eq!(read(saved), Ok(Some(state)));
                accepted += 1;
            }
            Ok(None) => {}
            Err(refusal) => {
                assert!(refusal.into_fault("the checkpoint").fix().is_some());
                refused += 1;
            }
        }
    }
    assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
}
