//! The memory that queries and results take, and how long a client can go without an answer.

use bson::doc;
use dispatcher_query::engine::{Engine, Outcome, Outgoing};
use dispatcher_query::{Code, Failure, Mode, QueryBudget, QueryCost};
use serde_json::{Value, json};

use crate::bench::{Bench, FRESH, ms, orders};

fn result(letter: &str, bytes: usize) -> [Value; 1] {
    [json!({ "_id": 1, "text": letter.repeat(bytes) })]
}

/// Has room for 10,000 bytes, of which the identical queries `a` and `twin` take about 6,000.
fn mostly_full() -> Bench {
    let mut bench = Bench::on(Engine::new(usize::MAX, 10_000), [orders("a"), orders("twin")]);
    assert_eq!(bench.after_a_write(&result("a", 6000)).len(), 2);
    assert!((6000..6200).contains(&bench.engine.total_size()));
    bench
}

#[test]
fn a_result_with_no_room_gives_an_error_and_is_retried_at_intervals_until_there_is_room() {
    let mut bench = mostly_full();
    bench.engine.register(orders("b").limit(1), FRESH, bench.now);
    bench.run_all(&result("b", 6000));
    let error = bench.replies().remove(0);
    assert!(error["code"] == "memory_limit_reached" && error["refused"] != true, "{error}");

    let (began, mut runs) = (bench.now, 0);
    while bench.now < began + ms(300_000) {
        bench.change(json!({}));
        while let Some(run) = bench.engine.poll_run(bench.now) {
            runs += run.find.limit;
            bench.answer(&run, &result("a", 6000));
        }
    }
    assert!((5..15).contains(&runs), "{runs} runs for 150 changes");
    assert!(bench.replies().is_empty() && bench.engine.total_size() < 6200);

    bench.engine.forget("a");
    assert!(bench.engine.total_size() > 6000);
    bench.engine.forget("twin");
    assert_eq!(bench.engine.total_size(), 0);
    assert!(bench.engine.next_run_at().unwrap() <= bench.now + ms(60_000));
    let run = bench.start();
    bench.answer(&run, &result("b", 6000));
    assert_eq!(bench.replies()[0]["kind"], "results");
}

#[test]
fn a_result_replaces_its_predecessor_and_frees_it_if_it_grows_too_large() {
    let mut bench = mostly_full();
    assert_eq!(bench.after_a_write(&result("b", 9000))[0]["kind"], "results");
    assert_eq!(bench.after_a_write(&result("c", 10_000))[0]["code"], "memory_limit_reached");
    assert_eq!(bench.engine.total_size(), 0);
}

#[test]
fn many_small_documents_count_for_more_than_their_text() {
    let documents = Vec::from_iter((0..100).map(|id| json!({ "_id": id })));
    let mut bench = Bench::on(Engine::new(usize::MAX, 4000), [orders("q")]);
    assert_eq!(bench.after_a_write(&documents)[0]["code"], "memory_limit_reached");
}

#[test]
fn a_large_result_is_not_kept_for_a_client_that_is_two_results_behind() {
    for (bytes, results, kind) in [(100, 2, "diff"), (20_000, 1, "diff"), (20_000, 2, "results")] {
        let engine = Engine::new(usize::MAX, usize::MAX);
        let mut bench = Bench::on(engine, [orders("q").mode(Mode::Diff)]);
        bench.change(json!({}));
        bench.run_all(&result("a", bytes));
        let Some(Outgoing::Reply { ticket, .. }) = bench.engine.poll_outgoing(bench.now) else {
            panic!("no reply");
        };
        for letter in &["b", "c"][..results] {
            assert!(bench.after_a_write(&result(letter, bytes)).is_empty());
        }
        bench.engine.settled(&ticket, true, bench.now);
        assert_eq!(bench.replies()[0]["kind"], kind, "{bytes} bytes, {results} behind");
    }
}

#[test]
fn clients_are_told_once_of_an_interruption_that_lasts_and_never_of_a_short_one() {
    let mut bench = Bench::with([orders("q").mode(Mode::Diff)]);
    let mut interrupt_for = |millis| {
        bench.change(json!({}));
        let (until, mut replies) = (bench.now + ms(millis), Vec::new());
        loop {
            let run = bench.start();
            let is_over = bench.now >= until;
            match is_over {
                true => bench.answer(&run, &[]),
                false => {
                    let cause = Failure::new(Code::QueryFailed, "no primary");
                    bench.finish(&run, Outcome::Interrupted(cause));
                }
            }
            replies.extend(bench.replies());
            if is_over {
                return replies;
            }
        }
    };
    assert!(interrupt_for(14_000).is_empty() && interrupt_for(14_000).is_empty());
    let [error, results] = &interrupt_for(60_000)[..] else { panic!("not two replies") };
    assert!(error["code"] == "query_failed" && error["message"] == "no primary", "{error}");
    assert_eq!(results["kind"], "results");
}

#[test]
fn identical_queries_share_their_budget_and_a_replacement_may_use_its_predecessors() {
    let cost = |first: i32| {
        let query = orders("q").filter(doc! { "n": { "$in": Vec::from_iter(first..1000) } });
        QueryCost::of(&query.find, query.to_json().len())
    };
    let mut budget = QueryBudget::new(500_000);
    for _ in 0..2 {
        assert_eq!(budget.check(cost(0), None), Ok(()));
        budget.take(cost(0));
    }
    assert_eq!(budget.check(cost(1), None).unwrap_err().code, Code::TooManyQueries);
    assert!(budget.check(cost(1), Some(cost(0))).is_err());

    budget.release(cost(0));
    assert!(budget.check(cost(1), None).is_err() && budget.check(cost(1), Some(cost(0))).is_ok());
    budget.release(cost(0));
    assert_eq!(budget.check(cost(1), None), Ok(()));

    let mut registrations = 0;
    while budget.check(cost(0), None).is_ok() {
        budget.take(cost(0));
        registrations += 1;
        assert!(registrations < 100, "each registration has a request of its own");
    }
}
