//! `queryd watch`.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_amqp_link::Connector;
use dispatcher_config::Config;
use dispatcher_core::Fault;
use dispatcher_core::json::{NumberLong, write_extended};
use dispatcher_core::raw::{Fields, Value};
use dispatcher_daemon::Signals;
use dispatcher_query_runtime::{self as client, Client, Count, Mode, Query};

use crate::cli::Watch;

/// What a killed `watch` leaves behind is gone this soon.
const TTL: Duration = Duration::from_secs(60);
const REMOVAL_TIME: Duration = Duration::from_secs(3);

type Json = Result<String, Box<dyn std::error::Error>>;

pub(crate) async fn watch(config: &Config, arguments: Box<Watch>) -> Result<(), Fault> {
    let Watch {
        namespace: (database, collection),
        filter,
        projection,
        sort,
        limit,
        count,
        group_by,
    } = *arguments;
    let client =
        Client::new(Connector::from_config(config)?).topology(crate::config::topology(config)?);
    let query =
        Query::new(format!("watch-{}", uuid::Uuid::new_v4().simple()), database, collection)
            .filter(filter)
            .mode(if projection.is_some() { Mode::Results } else { Mode::Diff })
            .projection(projection.unwrap_or_default())
            .sort(sort.unwrap_or_default())
            .limit(limit.unwrap_or(0))
            .ttl(TTL);
    let signals = Signals::listen()?;
    match (group_by, count) {
        (Some(path), _) => follow(client.count(query.group_by(path)), groups_json, signals).await,
        (None, true) => follow(client.count(query), count_json, signals).await,
        (None, false) => follow(client.watch(query), |it| documents_json(it), signals).await,
    }
}

async fn follow<T>(
    mut results: client::Watch<T>,
    json: fn(&T) -> Json,
    mut signals: Signals,
) -> Result<(), Fault> {
    let outcome = tokio::select! {
        _ = signals.stop_requested() => Ok(()),
        outcome = print(&mut results, json) => outcome,
    };
    let _ = tokio::time::timeout(REMOVAL_TIME, results.remove()).await;
    outcome
}

async fn print<T>(results: &mut client::Watch<T>, json: fn(&T) -> Json) -> Result<(), Fault> {
    let mut last_error = None;
    while let Some(result) = results.next().await {
        match &result {
            Ok(result) => {
                let line = json(result).map_err(|error| {
                    Fault::fatal(format!("cannot print the result as JSON: {error}"))
                })?;
                match writeln!(std::io::stdout(), "{line}") {
                    Ok(()) => {}
                    // The reader has had enough, as `head` does.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                    Err(error) => {
                        return Err(Fault::fatal(format!("cannot print to stdout: {error}")));
                    }
                }
            }
            Err(client::Error::Query(failure)) if failure.is_refusal() => {
                return Err(Fault::fatal(format!("the query was refused: {failure}")));
            }
            Err(error) if last_error.as_ref() == Some(error) => {}
            Err(client::Error::Broker(fault)) => tracing::warn!(fix = fault.fix(), "{fault}"),
            Err(error) => tracing::warn!("{error}"),
        }
        last_error = result.err();
    }
    Err(Fault::fatal("another client has removed the query, or an operator has")
        .with_fix("run the command again to register a new query"))
}

fn documents_json(documents: &[Document]) -> Json {
    let texts = documents.iter().map(document_json).collect::<Result<Vec<_>, _>>()?;
    Ok(format!("[{}]", texts.join(",")))
}

fn count_json(count: &Count) -> Json {
    document_json(&doc! { "count": count.total as i64 })
}

fn groups_json(count: &Count) -> Json {
    let groups =
        count.groups.iter().map(|(value, it)| doc! { "value": value, "count": *it as i64 });
    document_json(&doc! { "count": count.total as i64, "groups": Vec::from_iter(groups) })
}

/// In the form of a reply, so that a reader in JavaScript rounds no integer.
fn document_json(document: &Document) -> Json {
    let (raw, mut text) = (bson::RawDocumentBuf::try_from(document)?, Vec::new());
    write_extended(&mut text, Value::Document(Fields::of(&raw)), NumberLong::BeyondDouble)?;
    Ok(String::from_utf8(text)?)
}
