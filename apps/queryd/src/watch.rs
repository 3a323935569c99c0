//! `queryd watch`.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use bson::Document;
use dispatcher_amqp_link::Connector;
use dispatcher_config::Config;
use dispatcher_core::Fault;
use dispatcher_core::json::{NumberLong, write_extended};
use dispatcher_core::raw::{Fields, Value};
use dispatcher_daemon::Signals;
use dispatcher_query_runtime::{self as client, Client, Mode, Query};

use crate::cli::Watch;

/// What a killed `watch` leaves behind is gone this soon.
const TTL: Duration = Duration::from_secs(60);
const REMOVAL_TIME: Duration = Duration::from_secs(3);

pub(crate) async fn watch(config: &Config, arguments: Box<Watch>) -> Result<(), Fault> {
    let Watch { namespace: (database, collection), filter, projection, sort, limit } = *arguments;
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
    let mut signals = Signals::listen()?;
    let mut results = client.watch(query);
    let outcome = tokio::select! {
        _ = signals.stop_requested() => Ok(()),
        outcome = print(&mut results) => outcome,
    };
    let _ = tokio::time::timeout(REMOVAL_TIME, results.remove()).await;
    outcome
}

async fn print(results: &mut client::Watch) -> Result<(), Fault> {
    let mut last_error = None;
    while let Some(result) = results.next().await {
        match &result {
            Ok(documents) => {
                let line = json(documents).map_err(|error| {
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
    Err(Fault::fatal("another client has removed the query")
        .with_fix("run the command again to register a new query"))
}

/// In the form of a reply, so that a reader in JavaScript rounds no integer.
fn json(documents: &[Document]) -> Result<String, Box<dyn std::error::Error>> {
    let mut texts = Vec::new();
    for document in documents {
        let (raw, mut text) = (bson::RawDocumentBuf::try_from(document)?, Vec::new());
        write_extended(&mut text, Value::Document(Fields::of(&raw)), NumberLong::BeyondDouble)?;
        texts.push(String::from_utf8(text)?);
    }
    Ok(format!("[{}]", texts.join(",")))
}
