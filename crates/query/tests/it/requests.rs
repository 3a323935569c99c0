use std::time::Duration;

use bson::doc;
use dispatcher_query::{Code, Failure, Mode, Namespace, Policy, Query, View, request};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

fn policy(allowed: &[&str]) -> Policy {
    Policy {
        allowed: allowed.iter().map(|pattern| pattern.parse().unwrap()).collect(),
        reserved: vec![Namespace { database: "cqdb".into(), collection: "cqcoll".into() }],
        ..Policy::default()
    }
}

fn body(fields: &Value) -> Vec<u8> {
    let mut body = json!({ "name": "q", "database": "shop", "collection": "orders", "query": {} });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body.to_string().into()
}

fn admit(fields: &Value) -> Result<Query, Failure> {
    policy(&["*.*"]).admit(&body(fields))
}

#[test]
fn a_built_query_is_read_back_the_same() {
    let query = Query::new("naïve", "shop", "orders.open")
        .filter(doc! { "at": { "$gt": bson::DateTime::from_millis(5) }, "n": i64::MAX })
        .projection(doc! { "total": 1 })
        .sort(doc! { "z": -1, "a": 1 })
        .limit(10)
        .mode(Mode::Diff)
        .reply_key("k".repeat(32))
        .number_long()
        .ttl(Duration::from_millis(90_500));
    let read = policy(&["shop.*"]).admit(query.to_json().as_bytes()).unwrap();
    assert_eq!(format!("{read:?}"), format!("{query:?}"));
}

#[test]
fn a_built_count_is_read_back_the_same() {
    let query = || Query::new("q", "shop", "orders").filter(doc! { "status": "open" });
    for count in [query().mode(Mode::Count), query().group_by("to.city")] {
        let read = policy(&["shop.*"]).admit(count.to_json().as_bytes()).unwrap();
        assert_eq!((read.mode, format!("{read:?}")), (Mode::Count, format!("{count:?}")));
        assert_ne!(read.find.fingerprint(), query().find.fingerprint());
        assert_ne!(read.find.fingerprint(), query().group_by("to").find.fingerprint());
    }
}

#[test]
fn a_double_keeps_its_last_bit_in_a_request_and_in_a_result() {
    for total in [9.95 * 3.0, 19.99 * 5.0, 19.95 * 6.0] {
        let query = admit(&json!({ "query": { "total": total } })).unwrap();
        assert_eq!(query.find.filter, doc! { "total": total });

        let reply = json!({ "kind": "results", "sequence": 1, "documents": [{ "total": total }] });
        let mut view = View::default();
        view.apply(reply.to_string().as_bytes());
        assert_eq!(view.documents(), [doc! { "total": total }]);
    }
}

#[test]
fn canonical_numbers_nulls_and_a_byte_order_mark_are_understood() {
    let fields = json!({
        "limit": { "$numberLong": "10" },
        "sort": { "a": { "$numberDouble": "-1.0" } },
        "projection": null,
        "ttl": "10M",
    });
    let query = request::parse(&["\u{feff} ".as_bytes(), &body(&fields)].concat()).unwrap();
    assert_eq!((query.find.limit, query.ttl), (10, Some(Duration::from_secs(600))));
}

#[test]
fn every_sort_ends_in_the_id_unless_distance_gives_the_order() {
    let sort = |fields| admit(&fields).unwrap().find.command().get("sort").unwrap().to_string();
    assert_eq!(sort(json!({})), r#"{ "_id": 1 }"#);
    assert_eq!(sort(json!({ "sort": { "z": -1, "a": 1 } })), r#"{ "z": -1, "a": 1, "_id": 1 }"#);
    assert_eq!(sort(json!({ "sort": { "_id": -1 } })), r#"{ "_id": -1 }"#);
    assert_eq!(sort(json!({ "query": { "at": { "$near": [0, 0] } } })), "{}");
}

#[test]
fn a_malformed_field_is_named() {
    for (fields, named) in [
        (json!({ "name": "" }), "name"),
        (json!({ "name": 7 }), "name"),
        (json!({ "name": "é".repeat(128) }), "name"),
        (json!({ "name": "a\nb" }), "name"),
        (json!({ "database": null }), "database"),
        (json!({ "database": "shop.orders" }), "database"),
        (json!({ "collection": "$cmd" }), "collection"),
        (json!({ "collection": "c".repeat(251) }), "255 bytes"),
        (json!({ "query": null }), "query"),
        (json!({ "query": [] }), "query"),
        (json!({ "query": { "_id": { "$oid": "xyz" } } }), "Extended JSON"),
        (json!({ "query": { "a\u{0}b": 1 } }), "BSON"),
        (json!({ "sort": { "a": "up" } }), "sort"),
        (json!({ "sort": { "$natural": 1 } }), "sort"),
        (json!({ "sort": { "a": { "$meta": "randVal" } } }), "sort"),
        (json!({ "limit": -1 }), "limit"),
        (json!({ "limit": 1.5 }), "limit"),
        (json!({ "mode": "delta" }), "mode"),
        (json!({ "mode": "count", "projection": { "a": 1 } }), "projection"),
        (json!({ "mode": "count", "sort": { "a": 1 } }), "sort"),
        (json!({ "mode": "count", "limit": 1 }), "limit"),
        (json!({ "group_by": "status" }), "group_by"),
        (json!({ "mode": "diff", "group_by": "status" }), "group_by"),
        (json!({ "mode": "count", "group_by": "" }), "group_by"),
        (json!({ "mode": "count", "group_by": "a..b" }), "group_by"),
        (json!({ "mode": "count", "group_by": "$NOW" }), "group_by"),
        (json!({ "mode": "count", "group_by": "a.$b" }), "group_by"),
        (json!({ "mode": "count", "group_by": "a\u{0}b" }), "group_by"),
        (json!({ "mode": "count", "group_by": { "$rand": {} } }), "group_by"),
        (json!({ "ttl": 600 }), "ttl"),
        (json!({ "ttl": "0s" }), "ttl"),
        (json!({ "ttl": "99999y" }), "ttl"),
        (json!({ "skip": 1 }), "\"skip\""),
        (json!({ "mode": "diff", "projection": { "_id": 0 } }), "_id"),
        (json!({ "mode": "diff", "projection": { "_id": "$total" } }), "_id"),
        (json!({ "mode": "diff", "projection": { "_id.part": 1 } }), "_id"),
    ] {
        let failure = admit(&fields).unwrap_err();
        assert_eq!(failure.code, Code::InvalidRequest, "{fields}");
        assert!(failure.message.contains(named), "{fields}: {failure}");
    }
}

#[test]
fn javascript_and_unsteady_values_are_refused_at_any_depth() {
    let buried = |inner: Value| json!({ "query": { "$or": [{}, { "$and": [inner] }] } });
    for fields in [
        buried(json!({ "$where": "true" })),
        buried(json!({ "$sampleRate": 0.5 })),
        buried(json!({ "$expr": { "$function": {} } })),
        buried(json!({ "$expr": { "$not": [{ "$accumulator": {} }] } })),
        buried(json!({ "$expr": { "$lt": [{ "$rand": {} }, 0.5] } })),
        buried(json!({ "$expr": { "$lt": ["$at", "$$NOW"] } })),
        buried(json!({ "$expr": "$$CLUSTER_TIME" })),
        json!({ "mode": "count", "query": { "$where": "true" } }),
        json!({ "projection": { "a": { "$add": ["$$NOW", 1] } } }),
        json!({ "projection": { "a": "$$USER_ROLES.role" } }),
        json!({ "projection": { "a": { "$function": {} } } }),
        json!({ "projection": { "a": { "$_internalJsEmit": {} } } }),
    ] {
        assert_eq!(admit(&fields).unwrap_err().code, Code::OperatorNotAllowed, "{fields}");
    }
    assert!(admit(&json!({ "query": { "note": "$$NOW", "where": "$where" } })).is_ok());
}

#[test]
fn only_allowed_namespaces_are_admitted_and_never_internal_ones() {
    let admits = |pattern, namespace: &str| {
        let (database, collection) = namespace.split_once('.').unwrap();
        let fields = json!({ "database": database, "collection": collection });
        let outcome = policy(&[pattern]).admit(&body(&fields));
        outcome.map_err(|failure| assert_eq!(failure.code, Code::NamespaceNotAllowed)).is_ok()
    };
    for (pattern, allowed, refused) in [
        ("shop.orders", "shop.orders", "shop.orders2"),
        ("shop.*", "shop.a.b", "shop2.a"),
        ("t_*.orders", "t_7.orders", "t_7.x.orders"),
        ("shop.ab*ba", "shop.abba", "shop.aba"),
        ("shop.*a*b*", "shop.xaxbx", "shop.ba"),
    ] {
        assert!(admits(pattern, allowed) && !admits(pattern, refused), "{pattern}");
    }
    for internal in ["admin.x", "Admin.x", "local.oplog.rs", "config.x", "cqdb.cqcoll"] {
        assert!(!admits("*.*", internal) && !admits(internal, internal), "{internal}");
    }
    assert!(!admits("shop.*", "shop.system.profile"));
    assert!("shop".parse::<dispatcher_query::Pattern>().is_err());
}

#[test]
fn a_request_that_is_too_deep_or_too_long_still_gives_its_name() {
    let nested = |levels: usize| {
        let value = format!("{}{}", "[".repeat(levels - 2), "]".repeat(levels - 2));
        format!(r#"{{"query":{{"a":{value}}},"name":"q","database":"d","collection":"c"}}"#)
    };
    let outcome = |levels| {
        assert_eq!(request::address(nested(levels).as_bytes()).unwrap().name, "q");
        policy(&["*.*"]).admit(nested(levels).as_bytes()).map(drop).map_err(|failure| failure.code)
    };
    assert_eq!(outcome(request::MAX_DEPTH), Ok(()));
    assert_eq!(outcome(request::MAX_DEPTH + 1), Err(Code::RequestTooDeep));
    assert_eq!(outcome(10_000), Err(Code::RequestTooDeep));
    assert_eq!(outcome(1_000_000), Err(Code::RequestTooLarge));
}

fn odd_json() -> impl Strategy<Value = Value> {
    let keys = "$date $numberLong $numberInt $numberDouble $numberDecimal $oid $binary base64 \
                subType $uuid $timestamp t i $regularExpression pattern options $code $scope \
                $symbol $minKey $undefined $dbPointer $ref $id $or $expr a \0";
    let key = prop::sample::select(keys.split(' ').map(String::from).collect::<Vec<_>>());
    let texts = vec!["", "1", "-1e999", "NaN", "é", "\0", "9999-12-31T23:59:60Z", "0é0", "$$NOW"];
    let leaf = prop_oneof![
        prop::sample::select(texts).prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 12, 2, move |inner| {
        prop_oneof![
            1 => prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            4 => prop::collection::vec((key.clone(), inner), 1..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_request_is_refused_briefly_or_can_be_sent_to_mongodb(value in odd_json()) {
        for field in ["query", "projection", "sort", "limit", "group_by"] {
            for fields in [json!({ field: value }), json!({ field: { "a": value } })] {
                match admit(&fields) {
                    Ok(query) => prop_assert!(query.find.filter.to_vec().is_ok()),
                    Err(failure) => {
                        prop_assert!(failure.is_refusal() && failure.message.len() < 700);
                    }
                }
            }
        }
    }
}
