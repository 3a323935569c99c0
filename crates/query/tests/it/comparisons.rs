//! Which inserted documents make a filter's query run. queryd's own tests check the same rules
//! against MongoDB, with generated cases.

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, Timestamp, Uuid, bson, doc};

use crate::bench::{Bench, insert, orders};

const TWO_TO_THE_53: i64 = 1 << 53;

fn runs(filter: &Document, document: &Document) -> bool {
    let mut bench = Bench::with([orders("q").filter(filter.clone())]);
    bench.event(insert(1, document.clone()));
    bench.run_all(&[]) == 1
}

/// Takes two arrays of values for the field `a`.
#[track_caller]
fn check(filter: Document, may_match: Bson, ruled_out: Bson) {
    for (values, expected) in [(may_match, true), (ruled_out, false)] {
        for value in values.as_array().unwrap() {
            assert_eq!(runs(&filter, &doc! { "a": value }), expected, "{filter} and {value:?}");
        }
    }
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

#[test]
fn numbers_are_equal_by_value_whatever_their_types() {
    let ones = bson!([1, 1_i64, 1.0, decimal("1"), decimal("1.000"), decimal("0.1E+1")]);
    for one in ones.as_array().unwrap() {
        let others = bson!([2, 1.0_f64.next_up(), decimal("1.1"), "1", true, null, f64::NAN]);
        check(doc! { "a": one }, ones.clone(), others);
    }
    check(doc! { "a": -0.0 }, bson!([0, 0.0, decimal("-0")]), bson!([5e-324, false]));
    check(doc! { "a": f64::NAN }, bson!([f64::NAN, decimal("NaN")]), bson!([]));
}

#[test]
fn integers_that_share_a_double_are_told_apart() {
    let (even, odd) = (TWO_TO_THE_53, TWO_TO_THE_53 + 1);
    check(doc! { "a": odd }, bson!([odd, decimal("9007199254740993")]), bson!([even, even as f64]));
    check(doc! { "a": { "$gt": even as f64 } }, bson!([odd]), bson!([even]));
    check(doc! { "a": { "$lt": i64::MAX as f64 } }, bson!([i64::MAX]), bson!([i64::MAX as f64]));
}

#[test]
fn a_decimal_that_rounds_to_a_bound_may_lie_on_either_side() {
    let above_one = decimal("1.000000000000000000000000000000001");
    check(doc! { "a": { "$gt": 1 } }, bson!([&above_one]), bson!([1, decimal("0.9")]));
    check(doc! { "a": { "$lt": above_one } }, bson!([1]), bson!([2]));
    check(doc! { "a": { "$gt": 0 } }, bson!([decimal("1E-400")]), bson!([-0.0]));
}

#[test]
fn null_matches_a_missing_field() {
    for filter in [doc! { "a": null }, doc! { "a.x": null }, doc! { "a": { "$in": [1, null] } }] {
        assert!(runs(&filter, &doc! {}), "{filter}");
    }
    assert!(runs(&doc! { "a": { "$gte": null } }, &doc! {}) && !runs(&doc! { "a": 1 }, &doc! {}));
    check(doc! { "a": null }, bson!([null, Bson::Undefined, [1, null]]), bson!([0, "", [1], {}]));
    check(
        doc! { "a.x": null },
        bson!([1, {}, [{ "x": 1 }, {}]]),
        bson!([{ "x": 1 }, [{ "x": 1 }]]),
    );
}

#[test]
fn an_array_matches_by_its_items_and_each_condition_may_take_another() {
    check(doc! { "a": 1 }, bson!([[2, 1.0]]), bson!([[], [2], [{ "a": 1 }]]));
    check(doc! { "a": { "$gt": 4, "$lt": 6 } }, bson!([5, [1, 9]]), bson!([4, 6, [1, 2], [7, 9]]));
    check(doc! { "a": { "$gt": 6, "$lt": 4 } }, bson!([[1, 9]]), bson!([5, 9]));
    check(doc! { "a": { "$gt": 6, "$lt": "b" } }, bson!([[7, "a"]]), bson!([7, "a"]));
    check(doc! { "a": { "$all": [1, 2] } }, bson!([[2, 3, 1]]), bson!([1, [2, 3]]));
    let within = bson!([{ "x": 1 }, { "x": [1] }, [{ "x": 2 }, 3, { "x": [0, 1] }]]);
    check(doc! { "a.x": 1 }, within, bson!([1, [1], { "y": 1 }, [{ "x": 2 }]]));
    check(doc! { "a.0": 1 }, bson!([[1], { "0": 1 }, [{ "0": 1 }]]), bson!([1, { "0": 2 }]));
    check(doc! { "a.0.x": 1 }, bson!([[{ "x": 1 }], [[{ "x": 1 }]]]), bson!([]));
}

#[test]
fn a_range_holds_only_values_of_its_bounds_kind() {
    let date = DateTime::from_millis;
    let stamp = |time, increment| Timestamp { time, increment };
    let id = |byte| ObjectId::from_bytes([byte; 12]);
    let symbol = Bson::Symbol("c".into());
    check(doc! { "a": { "$gte": -2 } }, bson!([-2, -1.5, f64::INFINITY]), bson!([-3, "a", null]));
    check(doc! { "a": { "$gt": "b" } }, bson!(["ba", "é", symbol]), bson!(["b", "C", 7]));
    check(doc! { "a": { "$lt": date(0) } }, bson!([date(-1)]), bson!([date(0), date(1), -1]));
    let earlier = bson!([stamp(1, 9), date(9000)]);
    check(doc! { "a": { "$gt": stamp(2, 1) } }, bson!([stamp(u32::MAX, 0)]), earlier);
    check(doc! { "a": { "$lte": id(7) } }, bson!([id(7), id(1)]), bson!([id(200)]));
    check(doc! { "a": { "$gt": false } }, bson!([true]), bson!([false, 1]));
    let long = |end: &str| "a".repeat(100) + end;
    check(doc! { "a": { "$gt": long("b") } }, bson!([long("c")]), bson!([long("a"), long("b")]));
    let uuid = |byte| Uuid::from_bytes([byte; 16]);
    check(doc! { "a": uuid(1) }, bson!([uuid(1)]), bson!([uuid(2)]));
}

#[test]
fn what_is_not_understood_may_match_and_leaves_the_conditions_beside_it_in_force() {
    for unusual in [
        doc! { "a": { "$ne": 1 } },
        doc! { "a": { "$not": { "$eq": 1 } } },
        doc! { "a": { "$elemMatch": { "$eq": 2 } } },
        doc! { "a": { "$in": [2, [3]] } },
        doc! { "a": { "$regex": "^x" } },
        doc! { "a": { "$gt": Bson::MinKey } },
        doc! { "a": { "x": 2 } },
        doc! { "a": [2] },
        doc! { "$nor": [{ "a": 1 }] },
        doc! { "$expr": { "$eq": ["$a", 2] } },
        doc! { "$or": [{ "a": 2 }, { "a": { "$size": 1 } }] },
    ] {
        assert!(runs(&unusual, &doc! { "a": 1 }), "{unusual}");
        let both = doc! { "$and": [unusual, { "b": 1 }] };
        assert!(runs(&both, &doc! { "a": 1, "b": 1 }) && !runs(&both, &doc! { "a": 1 }), "{both}");
    }
}

#[test]
fn a_document_must_meet_all_of_an_and_and_one_branch_of_an_or() {
    let filter =
        doc! { "c": 1, "$or": [{ "a": 1 }, { "$and": [{ "a": 2 }, { "b": { "$lt": 5 } }] }] };
    for (a, b, c, expected) in
        [(1, 9, 1, true), (2, 4, 1, true), (2, 5, 1, false), (3, 4, 1, false), (1, 4, 2, false)]
    {
        assert_eq!(runs(&filter, &doc! { "a": a, "b": b, "c": c }), expected, "{a} {b} {c}");
    }
}

#[test]
fn what_would_take_too_long_to_compare_may_match() {
    let paths = Vec::from_iter((0..100).map(|n| doc! { format!("a.x{n}"): 1 }));
    check(doc! { "$or": paths }, bson!([vec![0; 5000]]), bson!([vec![0; 50]]));

    let wanted = Vec::from_iter(0..100);
    check(doc! { "a": { "$all": &wanted } }, bson!([&wanted]), bson!([&wanted[1..]]));
}
