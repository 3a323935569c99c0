//! What a client makes of replies.

use bson::{Bson, DateTime, doc};
use dispatcher_query::engine::{Engine, Outgoing};
use dispatcher_query::{Mode, Step, View};
use serde_json::{Value, json};

use crate::bench::{Bench, FRESH, orders, rows};

#[test]
fn a_view_ignores_stale_replies_and_notices_a_gap() {
    let mut view = View::default();
    let mut apply = |reply: Value| view.apply(reply.to_string().as_bytes());
    let diff = |sequence: i64| json!({ "kind": "diff", "sequence": sequence, "removed": [null] });
    let documents = json!([{ "_id": null, "n": { "$numberDouble": "NaN" } }]);
    let results =
        |sequence: i64| json!({ "kind": "results", "sequence": sequence, "documents": documents });

    assert_eq!(apply(diff(4)), Step::Gap);
    assert_eq!(apply(results(5)), Step::Changed);
    assert_eq!(apply(results(9)), Step::Unchanged);
    assert_eq!(apply(diff(6)), Step::Unchanged);
    assert_eq!(apply(json!({ "kind": "of a later release" })), Step::Unchanged);
    assert_eq!(apply(diff(10)), Step::Changed);
    assert_eq!(apply(diff(12)), Step::Gap);
    assert_eq!(view.documents().len(), 0);

    view.registered();
    assert_eq!(view.apply(results(1).to_string().as_bytes()), Step::Changed);
}

#[test]
fn a_view_reads_any_document_in_results_and_in_a_diff() {
    let nested = |wrap: fn(Bson) -> Bson| (0..180).fold(Bson::from(1), |inner, _| wrap(inner));
    let documents = [
        doc! { "_id": 1, "v": { "$date": "yesterday" }, "real": DateTime::from_millis(5) },
        doc! { "_id": 2, "v": [{ "$oid": 5 }, { "$numberLong": "x" }, { "$binary": {} }] },
        doc! { "_id": 3, "v": { "$date": { "at": DateTime::from_millis(5) }, "n": 1_i64 } },
        doc! { "_id": 4, "$date": "2020-01-01T00:00:00Z", "v": { "$undefined": 0, "$minKey": 2 } },
        doc! { "_id": 5, "v": nested(|inner| doc! { "a": inner }.into()) },
        doc! { "_id": 6, "v": nested(|inner| vec![inner].into()) },
        doc! { "_id": 7, "v": nested(|inner| doc! { "$date": inner, "b": 1 }.into()) },
    ];
    let mut bench = Bench::on(Engine::new(usize::MAX, usize::MAX), []);
    bench.engine.register(orders("q").mode(Mode::Diff).number_long(), FRESH, bench.now);
    let mut view = View::default();
    for documents in [&documents[..], &[], &documents] {
        bench.change(json!({}));
        let run = bench.start();
        bench.finish(&run, rows(&run, documents));
        let Some(Outgoing::Reply { ticket, body }) = bench.engine.poll_outgoing(bench.now) else {
            panic!("no reply");
        };
        bench.engine.settled(&ticket, true, bench.now);
        assert_eq!(view.apply(&body), Step::Changed);
        assert_eq!(view.documents(), documents);
    }
}

#[test]
fn a_reply_deeper_than_any_document_fails_without_a_crash() {
    let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
    let reply = format!(r#"{{"kind":"results","sequence":1,"documents":[{{"v":{deep}}}]}}"#);
    assert!(matches!(View::default().apply(reply.as_bytes()), Step::Failed(_)));
}

#[test]
fn a_view_follows_a_count() {
    let mut view = View::default();
    let count = |sequence: i64, values: [Value; 2]| {
        let groups = values.map(|value| json!({ "value": value, "count": 2 }));
        json!({ "kind": "count", "sequence": sequence, "count": 4, "groups": groups }).to_string()
    };
    let values = || [json!({ "$numberDouble": "NaN" }), json!({ "$date": "yesterday" })];
    assert_eq!(view.apply(count(5, values()).as_bytes()), Step::Changed);
    let plain = doc! { "$date": "yesterday" };
    assert_eq!((view.count().total, &view.count().groups[1]), (4, &(plain.into(), 2)));

    let others = || [json!(null), json!("open")];
    assert_eq!(view.apply(count(9, values()).as_bytes()), Step::Unchanged);
    assert_eq!(view.apply(count(8, others()).as_bytes()), Step::Unchanged);
    assert_eq!(view.apply(count(10, others()).as_bytes()), Step::Changed);
    assert_eq!(view.count().groups, [(Bson::Null, 2), ("open".into(), 2)]);

    view.registered();
    assert_eq!(view.apply(br#"{"kind":"count","sequence":1,"count":0}"#), Step::Changed);
    assert_eq!((view.count().total, view.count().groups.len()), (0, 0));
}
