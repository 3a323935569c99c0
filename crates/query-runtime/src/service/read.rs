//! One run of a query on MongoDB.

use std::time::Duration;

use bson::{Bson, RawDocument, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::json::{NumberLong, write_extended};
use dispatcher_core::raw::{Fields, Value};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::{LinkError, MongoLink};
use dispatcher_query::engine::{Outcome, Run};
use dispatcher_query::reply::Row;
use dispatcher_query::{Code, Failure, Find, Namespace};
use mongodb::Client;
use mongodb::options::{FindOptions, ReadConcern, ReadPreference, SelectionCriteria};
use serde_json::value::RawValue;

use super::setup::Setup;

const ANSWER_TIME: Duration = Duration::from_secs(5);

const MAX_TIME_EXPIRED: i32 = 50;
const UNAUTHORIZED: i32 = 13;
/// SnapshotTooOld, and SnapshotUnavailable, as for a capped collection before MongoDB 8.0.
const NO_SNAPSHOT: [i32; 2] = [239, 246];
/// The query itself is wrong: BadValue, FailedToParse, TypeMismatch, InvalidPipelineOperator.
const MALFORMED: [i32; 4] = [2, 9, 14, 168];
/// Elections, shutdowns, lost links and logins, a time that the server has yet to reach, and a
/// collection that was dropped or moved under the query.
const TRANSIENT: [i32; 21] = [
    6, 7, 18, 43, 63, 72, 89, 91, 133, 134, 175, 189, 237, 262, 9001, 10107, 11600, 11602, 13388,
    13435, 13436,
];

pub(super) struct Reading {
    pub(super) outcome: Outcome,
    /// False if the name is missing, or is a view or a time series.
    pub(super) is_collection: bool,
}

impl From<Outcome> for Reading {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, is_collection: true }
    }
}

pub(super) async fn read(setup: &Setup, Run { find, after, .. }: &Run, max_size: usize) -> Reading {
    let (action, time) = (format!("query {}", find.namespace), setup.policy.limits.max_run_time);
    let attempt = |concern| {
        setup.mongo.call(&action, time.saturating_add(ANSWER_TIME), |client| {
            rows(client, find, concern, *after, time, max_size)
        })
    };
    // Any other read misses a document whose index key moves behind the scan.
    let found = match attempt(ReadConcern::snapshot()).await {
        Err(error) if error.code().is_some_and(|code| NO_SNAPSHOT.contains(&code)) => {
            let found = attempt(ReadConcern::majority()).await;
            found.map(|rows| rows.map(Outcome::RowsWithoutSnapshot))
        }
        found => found.map(|rows| rows.map(Outcome::Rows)),
    };
    let outcome = match found {
        // A write has shown that the name is a collection's.
        Ok(Ok(outcome)) if after.is_some() => return outcome.into(),
        Ok(found) => found.unwrap_or_else(Outcome::Failed),
        Err(error) if is_transient(&error) => {
            setup.handle.warn(&error.into());
            return Outcome::Interrupted.into();
        }
        Err(error) => failure(&error, time),
    };
    match check_kind(&setup.mongo, &find.namespace).await {
        Ok(Ok(exists)) => Reading { outcome, is_collection: exists },
        Ok(Err(failure)) => Reading { outcome: Outcome::Failed(failure), is_collection: false },
        Err(_) => Outcome::Interrupted.into(),
    }
}

/// Refuses a namespace whose content can change with no event for it. Otherwise it says whether the
/// collection exists yet.
pub(super) async fn check_kind(
    mongo: &MongoLink,
    namespace: &Namespace,
) -> Result<Result<bool, Failure>, Fault> {
    // In this form it needs no privilege beyond `find`.
    let command = doc! {
        "listCollections": 1,
        "filter": { "name": &namespace.collection },
        "nameOnly": true,
        "authorizedCollections": true,
    };
    let action = format!("look up {namespace}");
    let listing = mongo.call(&action, ANSWER_TIME, async |client| {
        let mut found = client.database(&namespace.database).run_cursor_command(command).await?;
        let exists = found.advance().await?;
        Ok(exists.then(|| found.current().get_str("type").unwrap_or("collection").to_owned()))
    });
    Ok(match listing.await {
        Ok(Some(kind)) if kind != "collection" => Err(Failure::new(
            Code::NotACollection,
            format!(
                "{namespace} is of the type {kind}, which has no change \
                 stream; query an ordinary collection"
            ),
        )),
        Err(error) if is_transient(&error) => return Err(error.into()),
        Ok(kind) => Ok(kind.is_some()),
        // The run meets the same error, and reports it.
        Err(_) => Ok(true),
    })
}

fn failure(error: &LinkError, time: Duration) -> Outcome {
    let failure = Failure::new(Code::QueryFailed, error.to_string());
    match error.code() {
        Some(MAX_TIME_EXPIRED) => Outcome::FailedTemporarily(Failure::new(
            Code::QueryTimedOut,
            format!("the query ran for more than {time:?}; add an index, or narrow it"),
        )),
        Some(code) if MALFORMED.contains(&code) => Outcome::Failed(failure),
        _ => Outcome::FailedTemporarily(failure),
    }
}

fn is_transient(error: &LinkError) -> bool {
    match error.code() {
        // It is also the code of a login that has ended, as in a rotation.
        Some(UNAUTHORIZED) => Fault::from(error.clone()).class() == FaultClass::Transient,
        code => code.is_none_or(|code| TRANSIENT.contains(&code)),
    }
}

/// Reads only what a majority has, since no change would tell of a write that is rolled back.
async fn rows(
    client: Client,
    find: &Find,
    concern: ReadConcern,
    after: Option<Timestamp>,
    time: Duration,
    max_size: usize,
) -> mongodb::error::Result<Result<Vec<Row>, Failure>> {
    let mut session = client.start_session().causal_consistency(true).await?;
    let after = match after {
        Some(after) => after,
        None => {
            let admin = client.database("admin");
            let pong = admin.run_command(doc! { "ping": 1 }).await?;
            pong.get_document("$clusterTime")?.get_timestamp("clusterTime")?
        }
    };
    session.advance_operation_time(after);
    let options = FindOptions::builder()
        .projection(find.projection.clone())
        .sort(find.total_sort())
        .limit((find.limit > 0).then_some(i64::from(find.limit)))
        .batch_size(10_000)
        .max_time(time)
        .read_concern(concern)
        // MongoDB refuses this option on a view, which could show any collection. A view may take
        // the name at any moment, so no separate look at the name would be safe.
        .show_record_id(true)
        .selection_criteria(SelectionCriteria::from(ReadPreference::Primary))
        .comment(Bson::from("queryd"))
        .build();
    let Namespace { database, collection } = &find.namespace;
    let collection = client.database(database).collection::<RawDocumentBuf>(collection);
    let query = collection.find(find.filter.clone()).with_options(options);
    let mut cursor = query.session(&mut session).await?;
    let number_long = if find.number_long { NumberLong::Always } else { NumberLong::BeyondDouble };
    let (mut rows, mut size) = (Vec::new(), 0);
    while cursor.advance(&mut session).await? {
        let row = match row(cursor.current(), number_long) {
            Ok(row) => row,
            Err(why) => {
                let message = format!("a document of the result has no JSON form: {why}");
                return Ok(Err(Failure::new(Code::QueryFailed, message)));
            }
        };
        size += row.document.get().len() + 1;
        if size > max_size {
            let message =
                format!("the result has more than {max_size} bytes; add a limit or a projection");
            return Ok(Err(Failure::new(Code::ResultTooLarge, message)));
        }
        rows.push(row);
    }
    Ok(Ok(rows))
}

fn row(
    document: &RawDocument,
    number_long: NumberLong,
) -> Result<Row, Box<dyn std::error::Error + Send + Sync>> {
    let (mut json, mut id) = (Vec::with_capacity(document.as_bytes().len()), None);
    json.push(b'{');
    for field in Fields::of(document) {
        let (key, value) = field?;
        if key == b"$recordId" {
            continue;
        }
        if json.len() > 1 {
            json.push(b',');
        }
        write_extended(&mut json, Value::Text(key), number_long)?;
        json.push(b':');
        let start = json.len();
        write_extended(&mut json, value, number_long)?;
        if key == b"_id" && id.is_none() {
            id = Some(RawValue::from_string(str::from_utf8(&json[start..])?.into())?);
        }
    }
    json.push(b'}');
    Ok(Row { id, document: RawValue::from_string(String::from_utf8(json)?)? })
}
