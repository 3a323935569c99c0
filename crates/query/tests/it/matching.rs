//! Which runs and lookups a change causes.

use bson::{Bson, Document, bson, doc};
use dispatcher_query::engine::{Lookup, Outcome};
use dispatcher_query::{Code, Failure, Mode, Query};
use serde_json::json;

use crate::bench::{Bench, FRESH, delete, event, insert, orders, rows, update};

fn open_orders(customer: i32) -> Query {
    orders(&format!("q{customer}"))
        .filter(doc! { "customer": customer, "status": "open" })
        .sort(doc! { "total": -1 })
        .limit(5)
}

fn order(id: impl Into<Bson>, customer: i32) -> Document {
    doc! { "_id": id.into(), "customer": customer, "status": "open" }
}

/// The queries of the customers 0 to 9, of which the first holds the order with this id.
fn holding(id: impl Into<Bson>) -> Bench {
    let (mut bench, id) = (Bench::with((0..10).map(open_orders)), id.into());
    bench.event(insert(id.clone(), order(id.clone(), 0)));
    let run = bench.start();
    bench.finish(&run, rows(&run, &[order(id, 0)]));
    bench
}

/// Gives each run that is wanted an empty result, and returns the customers of their queries.
fn customers_run(bench: &mut Bench) -> Vec<i32> {
    let mut customers = Vec::new();
    while bench.engine.next_run_at().is_some() {
        let run = bench.start();
        customers.push(run.find.filter.get_i32("customer").unwrap());
        bench.answer(&run, &[]);
    }
    customers.sort_unstable();
    customers
}

#[test]
fn an_insert_runs_one_query_of_thousands_with_no_lookup() {
    let mut bench = Bench::with((0..5000).map(open_orders));
    bench.event(insert(1, order(1, 4321)));
    bench.event(insert(2, order(2, 5000)));
    bench.event(insert(3, doc! { "customer": 1, "status": "paid" }));
    assert_eq!(customers_run(&mut bench), [4321]);
    assert!(bench.engine.poll_lookup().is_none());
}

#[test]
fn a_delete_runs_the_queries_that_hold_its_id_in_any_form() {
    let forms = [(bson!(1), bson!(1.0)), (bson!({ "k": [1_i64] }), bson!({ "k": [1] }))];
    for (held, deleted) in forms {
        let mut bench = holding(held);
        bench.event(delete(2));
        assert_eq!(customers_run(&mut bench), [0; 0]);
        for expected in [vec![0], vec![]] {
            bench.event(delete(deleted.clone()));
            assert_eq!(customers_run(&mut bench), expected);
        }
    }
}

#[test]
fn a_hidden_id_is_still_held_and_a_computed_one_makes_every_delete_count() {
    for (projection, shown, runs) in [
        (doc! { "_id": 0 }, json!({ "n": 5 }), 0),
        (doc! { "_id": "$m" }, json!({ "_id": 1, "n": 5 }), 1),
    ] {
        let mut bench = Bench::with([open_orders(0).projection(projection)]);
        let found = [json!({ "_id": 1, "n": 5 })];
        assert_eq!(bench.after_a_write(&found)[0]["documents"], json!([shown]));
        bench.event(delete(2));
        assert_eq!(bench.run_all(&found), runs);
        bench.event(delete(1));
        assert_eq!(bench.run_all(&[]), 1);
    }
}

#[test]
fn an_update_is_looked_up_once_for_all_queries_and_only_if_that_is_needed() {
    let mut bench = holding(1);
    bench.event(update(2, doc! { "note": "no filter or sort has this" }));
    bench.event(update(2, doc! { "customer": 3, "status": "open" }));
    assert!(bench.engine.poll_lookup().is_none());
    assert_eq!(customers_run(&mut bench), [3]);

    bench.event(update(3, doc! { "status": "open" }));
    bench.event(update(4, doc! { "total": 9 }));
    bench.event(update(5, doc! { "customer": 6 }));
    let lookup = bench.lookup();
    assert_eq!(lookup.filter, doc! { "_id": { "$in": [3, 4, 5] } });
    assert_eq!(lookup.projection, doc! { "_id": 1, "customer": 1, "status": 1 });
    assert!(lookup.after.is_some() && bench.engine.next_run_at().is_none());
    // The third has been deleted since.
    bench.found(lookup, &[order(4, 8), order(3, 7)]);
    assert_eq!(customers_run(&mut bench), [7, 8]);
}

#[test]
fn updates_of_one_document_that_share_a_lookup_each_count() {
    let by_city = orders("q").filter(doc! { "customer": 1, "city": { "$gt": "" } });
    let mut bench = Bench::with([open_orders(0), by_city]);
    bench.event(update(1, doc! { "city": "Oslo" }));
    bench.event(update(1, doc! { "status": "paid" }));
    let lookup = bench.lookup();
    bench.found(lookup, &[doc! { "_id": 1, "customer": 1, "city": "Oslo", "status": "paid" }]);
    assert_eq!(customers_run(&mut bench), [1]);
}

#[test]
fn an_update_of_a_held_document_causes_one_run_whenever_its_lookup_ends() {
    for lookup_ends in ["before", "during", "after"] {
        let mut bench = holding(1);
        bench.event(update(1, doc! { "total": 9 }));
        let mut lookup = Some(bench.lookup());
        let mut at = |moment, bench: &mut Bench| {
            if let Some(lookup) = lookup.take_if(|_| moment == lookup_ends) {
                bench.found(lookup, &[order(1, 0)]);
            }
        };
        at("before", &mut bench);
        let run = bench.start();
        at("during", &mut bench);
        bench.finish(&run, rows(&run, &[order(1, 0)]));
        at("after", &mut bench);
        assert_eq!(bench.engine.next_run_at(), None, "{lookup_ends}");
    }
}

#[test]
fn a_change_during_a_run_repeats_it_only_if_the_new_result_has_that_document() {
    for (deleted, expected) in [(2, vec![0]), (3, vec![])] {
        let mut bench = holding(1);
        bench.event(insert(2, order(2, 0)));
        let run = bench.start();
        bench.engine.changed(&event(9, delete(deleted)), bench.now);
        bench.finish(&run, rows(&run, &[order(1, 0), order(2, 0)]));
        assert_eq!(customers_run(&mut bench), expected);
    }
}

#[test]
fn a_change_during_a_run_is_not_lost_among_more_than_can_be_remembered() {
    let mut bench = holding(1);
    bench.event(insert(2, order(2, 0)));
    let run = bench.start();
    for id in 2..70_000 {
        bench.event(delete(id));
    }
    bench.finish(&run, rows(&run, &[order(1, 0), order(2, 0)]));
    assert_eq!(customers_run(&mut bench), [0]);
}

#[test]
fn a_run_reads_no_earlier_than_a_change_that_ruled_it_out() {
    let mut bench = holding(1);
    bench.event(insert(2, order(2, 0)));
    bench.engine.changed(&event(9, delete(2)), bench.now);
    assert_eq!(bench.start().after.unwrap().time, 9);
}

#[test]
fn every_query_runs_if_a_document_cannot_be_looked_up() {
    let (all, open) = (Vec::from_iter(0..10), || doc! { "status": "open" });
    let mut bench = holding(1);
    bench.event(update(2, open()));
    let lookup = bench.lookup();
    bench.engine.documents_found(lookup, None, bench.now);
    assert_eq!(customers_run(&mut bench), all);

    bench.event(update("k".repeat(2000), open()));
    assert_eq!(customers_run(&mut bench), all);

    // While one lookup hangs, the changes that wait for the next have a limit.
    bench.event(update(2, open()));
    let hanging = bench.lookup();
    for id in 0..10_000 {
        bench.event(update(id, open()));
    }
    assert!(bench.engine.poll_lookup().is_none() && bench.engine.next_run_at().is_none());
    bench.event(update(2, open()));
    assert_eq!(customers_run(&mut bench), all);
    bench.found(hanging, &[]);
    assert!(bench.engine.poll_lookup().is_none());
}

#[test]
fn changes_beyond_one_lookup_wait_for_the_next() {
    let mut bench = holding(1);
    (100..700).for_each(|id| bench.event(update(id, doc! { "status": "open" })));
    let first = bench.lookup();
    assert_eq!(first.filter.get_document("_id").unwrap().get_array("$in").unwrap().len(), 500);
    bench.found(first, &[]);
    let second = bench.lookup();
    bench.found(second, &[order(699, 5)]);
    assert_eq!(customers_run(&mut bench), [5]);
}

#[test]
fn the_documents_of_an_external_feed_are_not_trusted() {
    let mut bench = holding(1);
    bench.change(json!({ "id": 2, "after": { "_id": 2, "customer": 4 } }));
    let lookup = bench.lookup();
    bench.found(lookup, &[order(2, 4)]);
    assert_eq!(customers_run(&mut bench), [4]);
    bench.change(json!({ "op": "delete", "id": { "$numberLong": "1" } }));
    assert_eq!(customers_run(&mut bench), [0]);
}

#[test]
fn nothing_is_ruled_out_by_value_until_the_collection_is_known_to_have_no_collation() {
    let mut bench = holding(1);
    let runs_for_an_insert = |bench: &mut Bench| {
        bench.event(insert(2, order(2, 99)));
        bench.run_all(&[])
    };
    let create = |bench: &mut Bench| {
        bench.event(doc! { "operationType": "create" });
        assert_eq!(bench.run_all(&[]), 10);
    };
    create(&mut bench);
    let Some(Lookup::Collation(outdated)) = bench.engine.poll_lookup() else { panic!("none") };
    assert_eq!(runs_for_an_insert(&mut bench), 10);
    create(&mut bench);
    bench.engine.collation_found(outdated, Some(true));
    assert_eq!(runs_for_an_insert(&mut bench), 10);

    assert_eq!(bench.answer_collations(None), 1);
    assert_eq!(runs_for_an_insert(&mut bench), 10);
    assert_eq!(bench.answer_collations(Some(false)), 1);
    assert_eq!(runs_for_an_insert(&mut bench), 10);
    assert!(bench.engine.statistics().iter().all(|(_, query)| !query.is_by_value));

    bench.engine.resync("shop", bench.now);
    assert_eq!((bench.answer_collations(Some(true)), bench.run_all(&[])), (1, 10));
    assert_eq!(runs_for_an_insert(&mut bench), 0);
}

#[test]
fn a_failed_query_runs_at_any_change_since_any_document_may_be_the_cause() {
    let mut bench = holding(1);
    bench.event(insert(2, order(2, 4)));
    let run = bench.start();
    bench.finish(&run, Outcome::Failed(Failure::new(Code::ResultTooLarge, "too large")));
    for expected in [vec![4], vec![]] {
        bench.event(delete(3));
        assert_eq!(customers_run(&mut bench), expected);
    }
}

#[test]
fn a_removed_query_leaves_the_index_to_those_that_share_its_conditions() {
    let range =
        |name, limit| orders(name).filter(doc! { "customer": 1, "n": { "$gt": 1 } }).limit(limit);
    let mut bench = Bench::with([range("a", 1), range("b", 2), range("c", 3)]);
    bench.engine.forget("a");
    bench.engine.register(open_orders(5).reply_key("b"), FRESH, bench.now);
    bench.run_all(&[]);
    bench.event(insert(1, doc! { "customer": 1, "n": 2 }));
    assert_eq!(bench.start().find.limit, 3);
    assert_eq!(bench.engine.next_run_at(), None);
}

#[test]
fn a_count_runs_for_a_delete_or_an_update_of_its_fields_unless_a_pre_image_rules_that_out() {
    let count = |n: i32| orders(&format!("q{n}")).filter(doc! { "customer": n }).group_by("status");
    let mut bench = Bench::with((0..3).map(count));
    let before = |mut event: Document| {
        event.insert("before", order(1, 1));
        event
    };
    for (event, expected) in [
        (insert(1, order(1, 1)), vec![1]),
        (update(1, doc! { "note": 1 }), vec![]),
        (update(1, doc! { "customer": 2 }), vec![0, 1, 2]),
        (before(update(1, doc! { "customer": 2 })), vec![1, 2]),
        (delete(1), vec![0, 1, 2]),
        (before(delete(1)), vec![1]),
        (update(1, doc! { "status": "paid" }), vec![0, 1, 2]),
    ] {
        bench.event(event.clone());
        assert_eq!(customers_run(&mut bench), expected, "{event}");
    }
}

#[test]
fn a_count_shares_no_run_with_a_find_and_is_sent_when_it_changes() {
    let mut bench = Bench::with([orders("find"), orders("q").mode(Mode::Count)]);
    bench.change(json!({}));
    assert_eq!(bench.run_all(&[]), 2);
    bench.engine.forget("find");

    let groups = [json!({ "_id": null, "count": 12 })];
    let count = json!({ "kind": "count", "name": "q", "sequence": 2, "count": 12 });
    assert_eq!(bench.after_a_write(&groups), [count]);
    assert!(bench.after_a_write(&groups).is_empty());
}
