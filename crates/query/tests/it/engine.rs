use std::time::Duration;

use bson::{Document, doc};
use dispatcher_query::engine::{Outcome, Outgoing, Sequence};
use dispatcher_query::{Code, Failure, Mode, Query, Rows};
use serde_json::{Value, json};

use crate::bench::{Bench, FRESH, change, ms, orders};

#[test]
fn identical_queries_share_a_run_and_an_unchanged_result_sends_nothing() {
    let sorted = |name, sort| orders(name).sort(sort);
    let mut bench = Bench::with([
        sorted("a", doc! { "x": 1, "y": 1 }),
        sorted("b", doc! { "x": 1, "y": 1 }).mode(Mode::Diff),
        sorted("c", doc! { "y": 1, "x": 1 }),
        Query::new("elsewhere", "shop", "orders2"),
    ]);
    assert_eq!(bench.engine.next_run_at(), None);

    bench.change(json!({}));
    assert_eq!(bench.run_all(&[]), 2);
    assert!(bench.replies().is_empty());
    assert_eq!(bench.after_a_write(&[json!({ "_id": 1 })]).len(), 3);
}

#[test]
fn a_burst_causes_a_handful_of_runs_and_the_last_one_covers_its_end() {
    let mut bench = Bench::with([orders("q")]);
    let mut runs = 0;
    for write in 1..=10_000 {
        bench.now += Duration::from_micros(200);
        bench.engine.changed(&change(write, json!({})), bench.now);
        runs += bench.run_all(&[]);
    }
    assert!(runs <= 5, "{runs} runs");
    assert!(bench.engine.next_run_at().unwrap() <= bench.now + ms(1000));
    assert_eq!(bench.start().after.unwrap().time, 10_000);
}

#[test]
fn an_update_runs_only_the_queries_that_use_its_fields() {
    let runs = |filter: Document, projection: Document, update: Value| {
        let query = orders("q").filter(filter).projection(projection).sort(doc! { "rank": 1 });
        let mut bench = Bench::with([query]);
        let mut fields = json!({ "op": "update", "updated": {} });
        fields.as_object_mut().unwrap().extend(update.as_object().unwrap().clone());
        bench.change(fields);
        bench.run_all(&[]) == 1
    };
    let filter = || doc! { "$or": [{ "to.city": "Oslo" }, { "items.sku": 1 }, { "tags.0": "a" }] };
    let set = |path: &str| json!({ "updated": { path: 1 } });
    for path in ["total", "total.net", "rank", "to", "to.city.x", "items.3.sku", "items.3", "tags"]
    {
        assert!(runs(filter(), doc! { "total": 1 }, set(path)), "{path}");
    }
    for path in ["note", "totals", "to.street", "7"] {
        assert!(!runs(filter(), doc! { "total": true, "_id": 0 }, set(path)), "{path}");
    }
    for update in [json!({ "removed": ["total"] }), json!({ "truncated": [{ "field": "items" }] })]
    {
        assert!(runs(filter(), doc! { "total": 1 }, update));
    }
    for projection in [doc! {}, doc! { "_id": 0 }, doc! { "x": 0 }, doc! { "x": "$note" }] {
        assert!(runs(filter(), projection, set("note")));
    }
    for operator in ["$expr", "$text", "$jsonSchema"] {
        assert!(runs(doc! { "$and": [{ operator: {} }] }, doc! { "total": 1 }, set("note")));
    }
}

#[test]
fn a_diff_lists_what_was_added_changed_and_removed() {
    let mut bench = Bench::with([orders("q").mode(Mode::Diff).sort(doc! { "n": 1 })]);
    bench.after_a_write(&[json!({ "_id": 1 }), json!({ "_id": 2 }), json!({ "_id": 3 })]);
    let new = [json!({ "_id": 4 }), json!({ "_id": 3, "n": 1 }), json!({ "_id": 1 })];
    let expected = json!({
        "kind": "diff", "name": "q", "sequence": 3,
        "added": [{ "_id": 4 }], "changed": [{ "_id": 3, "n": 1 }], "removed": [2],
        "order": [4, 3, 1],
    });
    assert_eq!(bench.after_a_write(&new), [expected]);
}

#[test]
fn whole_results_stand_in_for_a_diff_that_is_too_large_or_ambiguous() {
    let mut bench = Bench::with([orders("q").mode(Mode::Diff)]);
    let long = |letter: &str| [json!({ "_id": letter.repeat(600) })];
    assert_eq!(bench.after_a_write(&long("a"))[0]["kind"], "diff");
    assert_eq!(bench.after_a_write(&long("b"))[0]["kind"], "results");
    let twins = [json!({ "_id": 1, "shard": 1 }), json!({ "_id": 1, "shard": 2 })];
    assert_eq!(bench.after_a_write(&twins)[0]["kind"], "results");
}

#[test]
fn a_resync_sends_full_results_to_the_whole_database_even_if_unchanged() {
    let queries = [orders("a").mode(Mode::Diff), Query::new("b", "shop", "users")];
    let mut bench = Bench::with(queries.into_iter().chain([Query::new("c", "shop2", "users")]));
    bench.change(json!({ "op": "resync", "collection": null }));
    assert_eq!(bench.run_all(&[]), 2);
    let replies = bench.replies();
    assert!(replies.len() == 2 && replies.iter().all(|reply| reply["kind"] == "results"));
}

#[test]
fn a_registration_is_not_answered_by_a_run_that_began_before_it() {
    let mut bench = Bench::with([orders("old")]);
    bench.change(json!({}));
    let early = bench.start();
    bench.engine.register(orders("new"), FRESH, bench.now);
    bench.answer(&early, &[]);
    assert!(bench.replies().is_empty());

    let run = bench.start();
    assert_eq!(run.after, None);
    bench.answer(&run, &[]);
    assert_eq!(bench.replies()[0]["name"], "new");
}

#[test]
fn a_failure_is_told_once_and_full_results_follow_it() {
    let mut bench = Bench::with([orders("q").mode(Mode::Diff)]);
    bench.change(json!({}));
    let timeout = || Outcome::FailedTemporarily(Failure::new(Code::QueryTimedOut, "too slow"));
    let mut kinds = Vec::new();
    let interrupted = Outcome::Interrupted(Failure::new(Code::QueryFailed, "no primary"));
    for outcome in [interrupted, timeout(), timeout(), Outcome::Rows(Rows::default())] {
        let run = bench.start();
        bench.finish(&run, outcome);
        kinds.extend(bench.replies().iter().map(|reply| reply["kind"].clone()));
    }
    assert_eq!(kinds, ["error", "results"]);
    assert_eq!(bench.engine.next_run_at(), None);
}

#[test]
fn no_sequence_number_is_used_before_it_is_reserved() {
    let mut bench = Bench::with([]);
    bench.engine.register(orders("q"), Sequence { last: 41, reserved: 41 }, ms(0));
    bench.run_all(&[]);
    let Some(Outgoing::Reserve { key, up_to }) = bench.engine.poll_outgoing(ms(0)) else {
        panic!("no reservation");
    };
    assert!(bench.after_a_write(&[json!({ "_id": 1 })]).is_empty());
    bench.engine.reserved(&key, up_to, bench.now);
    assert_eq!(bench.replies()[0]["sequence"], 42);
}

#[test]
fn a_forgotten_query_neither_runs_nor_replies() {
    let mut bench = Bench::with([orders("q")]);
    bench.change(json!({}));
    let run = bench.start();
    bench.change(json!({}));
    assert_eq!(bench.engine.forget("q"), Some(1));
    bench.answer(&run, &[json!({ "_id": 1 })]);
    assert!(bench.replies().is_empty());
    assert_eq!(bench.engine.next_run_at(), None);
}

#[test]
fn registrations_that_come_faster_than_runs_starve_nobody() {
    let mut bench = Bench::with([]);
    bench.engine.register(orders("q"), FRESH, bench.now);
    for _ in 0..3 {
        let run = bench.start();
        bench.engine.register(orders("q"), FRESH, bench.now);
        bench.answer(&run, &[]);
        assert_eq!(bench.replies().len(), 1);
    }
}

#[test]
fn after_a_read_with_no_snapshot_every_update_runs_the_query() {
    let mut bench = Bench::with([orders("q").projection(doc! { "total": 1 })]);
    let unrelated = json!({ "op": "update", "id": 1, "updated": { "note": 1 } });
    bench.change(json!({}));
    let run = bench.start();
    bench.change(unrelated.clone());
    bench.finish(&run, Outcome::RowsWithoutSnapshot(Rows::default()));
    let run = bench.start();
    bench.finish(&run, Outcome::RowsWithoutSnapshot(Rows::default()));
    assert_eq!(bench.engine.next_run_at(), None);

    for runs in [1, 0] {
        bench.change(unrelated.clone());
        assert_eq!(bench.run_all(&[]), runs);
    }
}

#[test]
fn a_planned_run_gives_way_to_a_change() {
    let mut bench = Bench::with([orders("q")]);
    bench.change(json!({}));
    let run = bench.start();
    bench.answer(&run, &[]);
    bench.engine.run_again_at(&run, ms(60_000));
    assert_eq!(bench.engine.next_run_at(), Some(ms(60_000)));

    bench.change(json!({}));
    let run = bench.start();
    assert!(bench.now < ms(60_000) && run.after.is_some());
    bench.answer(&run, &[]);
    assert_eq!(bench.engine.next_run_at(), None);
}

#[test]
fn holding_shared_names_back_delays_no_private_query() {
    let mut bench = Bench::with([orders("shared"), orders("private").reply_key("key")]);
    bench.engine.hold_shared();
    let names = |replies: Vec<Value>| Vec::from_iter(replies.iter().map(|r| r["name"].clone()));
    assert_eq!(names(bench.after_a_write(&[json!({ "_id": 1 })])), ["private"]);
    bench.engine.release_shared(bench.now);
    assert_eq!(names(bench.replies()), ["shared"]);
}
