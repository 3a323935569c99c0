//! `queryd list`.

use dispatcher_config::{Config, format_time};
use dispatcher_core::Fault;
use dispatcher_daemon::report;
use dispatcher_mongo_link::MongoLink;
use dispatcher_query::{Mode, request};
use dispatcher_query_runtime::service::Registration;
use serde_json::{Value, json};

pub(crate) async fn list(config: &Config, json: bool) -> Result<(), Fault> {
    let queries = crate::config::registry(config)?.list(&MongoLink::from_config(config)?).await?;
    report::print(&if json {
        report::json(queries.iter().map(object).collect::<Vec<_>>())
    } else if queries.is_empty() {
        "no queries are registered\n".to_owned()
    } else {
        let headings = ["NAME", "NAMESPACE", "MODE", "OWNER", "EXPIRES", "QUERY"];
        report::titled(headings, queries.iter().map(row))
    })
}

fn object(stored: &Registration) -> Value {
    json!({
        "name": stored.name,
        "private": stored.is_private,
        "conflict": stored.is_in_conflict,
        "owner": stored.owner,
        "registered_at": format_time(stored.registered_at),
        "expires_at": stored.expires_at.map(format_time),
        "request": body(stored),
    })
}

fn row(stored: &Registration) -> [String; 6] {
    let query = request::parse(stored.request.as_bytes()).ok();
    let is_diff = query.as_ref().is_some_and(|query| query.mode == Mode::Diff);
    [
        stored.name.clone(),
        query.map(|query| query.find.namespace.to_string()).unwrap_or_default(),
        if is_diff { "diff" } else { "results" }.into(),
        stored.owner.clone().unwrap_or_default(),
        stored.expires_at.map_or("never".into(), format_time),
        body(stored)["query"].to_string(),
    ]
}

/// The request without its reply key, which is a secret.
fn body(stored: &Registration) -> Value {
    let text = stored.request.trim_start_matches('\u{feff}');
    let mut body: Value = serde_json::from_str(text).unwrap_or_default();
    body.as_object_mut().map(|fields| fields.shift_remove("reply_key"));
    body
}
