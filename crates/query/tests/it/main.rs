//! The rules, with no servers.
#![cfg(test)]

mod convergence;
mod engine;
mod requests;

use std::time::Duration;

use dispatcher_query::Change;
use dispatcher_query::engine::{Outcome, Sequence};
use dispatcher_query::reply::Row;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

const FRESH: Sequence = Sequence { last: 0, reserved: 1000 };

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn rows(documents: &[Value]) -> Outcome {
    let row = |document: &Value| Row {
        id: document.get("_id").map(|id| to_raw_value(id).unwrap()),
        document: to_raw_value(document).unwrap(),
    };
    Outcome::Rows(documents.iter().map(row).collect())
}

/// A change to `shop.orders` at second `time`, unless `fields` says otherwise.
fn change(time: u32, fields: Value) -> Change {
    let mut body = json!({
        "op": "insert",
        "database": "shop",
        "collection": "orders",
        "clusterTime": { "$timestamp": { "t": time, "i": 1 } },
    });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Change::parse(body.to_string().as_bytes()).unwrap()
}
