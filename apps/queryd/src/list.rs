//! `queryd list`.

use dispatcher_config::{Config, format_time};
use dispatcher_core::Fault;
use dispatcher_daemon::report;
use dispatcher_mongo_link::MongoLink;
use dispatcher_query::request;
use dispatcher_query_runtime::service::{Registration, Statistics};
use serde_json::{Value, json};

const HEADINGS: [&str; 12] = [
    "NAME",
    "NAMESPACE",
    "MODE",
    "OWNER",
    "EXPIRES",
    "RUNS",
    "LAST RUN",
    "TOOK",
    "DOCUMENTS",
    "BYTES",
    "MATCHING",
    "QUERY",
];

pub(crate) async fn list(config: &Config, json: bool) -> Result<(), Fault> {
    let (registry, mongo) = (crate::config::registry(config)?, MongoLink::from_config(config)?);
    let mut queries = registry.list(&mongo).await?;
    let outdated = "the statistics may be missing or out of date";
    match registry.refresh_statistics(&mongo).await {
        Ok(true) => queries = registry.list(&mongo).await?,
        Ok(false) => tracing::warn!("{outdated}, since no active instance has answered"),
        Err(fault) => tracing::warn!(fix = fault.fix(), "{outdated}: {fault}"),
    }
    report::print(&if json {
        report::json(queries.iter().map(object).collect::<Vec<_>>())
    } else if queries.is_empty() {
        "no queries are registered\n".to_owned()
    } else {
        report::titled(HEADINGS, queries.iter().map(row))
    })
}

fn object(stored: &Registration) -> Value {
    let statistics = stored.statistics.as_ref();
    json!({
        "name": stored.name,
        "private": stored.is_private,
        "conflict": stored.is_in_conflict,
        "owner": stored.owner,
        "registered_at": format_time(stored.registered_at),
        "expires_at": stored.expires_at.map(format_time),
        "runs": statistics.map(|it| it.runs),
        "last_run_at": statistics.and_then(|it| it.last_run_at).map(format_time),
        "last_run_ms": statistics.and_then(last_run_ms),
        "result_documents": statistics.and_then(|it| it.documents),
        "result_bytes": statistics.and_then(|it| it.bytes),
        "error": statistics.and_then(|it| it.error),
        "matched_by_value": statistics.map(|it| it.is_by_value),
        "request": body(stored),
    })
}

fn row(stored: &Registration) -> [String; 12] {
    let query = request::parse(stored.request.as_bytes()).ok();
    let cell = |read: fn(&Statistics) -> Option<String>| {
        stored.statistics.as_ref().and_then(read).unwrap_or_default()
    };
    [
        stored.name.clone(),
        query.as_ref().map(|query| query.find.namespace.to_string()).unwrap_or_default(),
        query.map(|query| query.mode).unwrap_or_default().name().into(),
        stored.owner.clone().unwrap_or_default(),
        stored.expires_at.map_or("never".into(), format_time),
        cell(|it| Some(it.runs.to_string())),
        cell(|it| it.last_run_at.map(format_time)),
        cell(|it| last_run_ms(it).map(|millis| format!("{millis:.1}ms"))),
        cell(|it| match it.error {
            Some(code) => json!(code).as_str().map(Into::into),
            None => it.documents.map(|documents| documents.to_string()),
        }),
        cell(|it| Some(it.bytes?.to_string())),
        cell(|it| Some(if it.is_by_value { "by value" } else { "every change" }.into())),
        body(stored)["query"].to_string(),
    ]
}

fn last_run_ms(statistics: &Statistics) -> Option<f64> {
    statistics.last_run_micros.map(|micros| micros as f64 / 1000.0)
}

/// The request without its reply key, which is a secret.
fn body(stored: &Registration) -> Value {
    let text = stored.request.trim_start_matches('\u{feff}');
    let mut body: Value = serde_json::from_str(text).unwrap_or_default();
    body.as_object_mut().map(|fields| fields.shift_remove("reply_key"));
    body
}
