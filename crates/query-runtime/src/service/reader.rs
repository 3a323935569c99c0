//! Runs the queries that are due.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, RawDocument, RawDocumentBuf, Timestamp, doc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_encoding::raw::Fields;
use dispatcher_encoding::{JsonStyle, to_json, write_json};
use dispatcher_mongo_link::{LinkError, MongoLink};
use dispatcher_query::engine::{Engine, Outcome, Run};
use dispatcher_query::reply::Row;
use dispatcher_query::{Code, Failure, Find, Namespace};
use mongodb::Client;
use mongodb::options::{FindOptions, ReadConcern, ReadPreference, SelectionCriteria};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::term::Term;

/// The most runs at once, those that have overstayed their lane included.
pub(super) const MAX_RUNS: usize = 96;
const LANE_WIDTH: usize = 8;
/// A run that takes longer makes way for the next.
const QUICK: Duration = Duration::from_millis(50);
const ANSWER_TIME: Duration = Duration::from_secs(5);

const MAX_TIME_EXPIRED: i32 = 50;
const UNAUTHORIZED: i32 = 13;
/// The query itself is wrong: BadValue, FailedToParse, TypeMismatch, InvalidPipelineOperator.
const MALFORMED: [i32; 4] = [2, 9, 14, 168];
/// Elections, shutdowns, lost links and logins, a time that the server has yet to reach, and a
/// collection that was dropped or moved under the query.
const PASSING: [i32; 21] = [
    6, 7, 18, 43, 63, 72, 89, 91, 133, 134, 175, 189, 237, 262, 9001, 10107, 11600, 11602, 13388,
    13435, 13436,
];

/// Queries that used half their time or more wait for each other, and for no other.
struct Lanes {
    quick: Semaphore,
    slow: Semaphore,
    all: Semaphore,
}

pub(super) async fn run_queries(term: &Arc<Term>) -> Infallible {
    let [quick, slow, all] = [LANE_WIDTH, LANE_WIDTH, MAX_RUNS].map(Semaphore::new);
    let lanes = Arc::new(Lanes { quick, slow, all });
    // One task for each group of identical queries at most.
    let mut running = JoinSet::new();
    loop {
        term.board.wait(Engine::next_run_at).await;
        while running.try_join_next().is_some() {}
        while let Some(run) = term.board.ask(Engine::poll_run) {
            let (term, lanes) = (term.clone(), lanes.clone());
            running.spawn(async move {
                let (outcome, took) = execute(&term, &lanes, &run).await;
                term.board.tell(|engine, now| engine.finished(&run, outcome, took, now));
            });
        }
    }
}

/// Refuses a namespace whose content can change with no event for it. One that does not exist yet
/// passes.
pub(super) async fn check_kind(
    mongo: &MongoLink,
    namespace: &Namespace,
) -> Result<Result<(), Failure>, Fault> {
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
            format!("{namespace} is of the type {kind}, which has no change stream"),
        )),
        Err(error) if is_passing(&error) => return Err(error.into()),
        // The run meets the same error, and reports it.
        _ => Ok(()),
    })
}

async fn execute(term: &Term, lanes: &Lanes, run: &Run) -> (Outcome, Duration) {
    if let Err(fault) = term.feeds.ready(&run.find.namespace.database).await {
        let fix = fault.fix().map(|fix| format!("; {fix}")).unwrap_or_default();
        let failure = Failure::new(Code::FeedFailed, format!("{fault}{fix}"));
        return (Outcome::Failed(failure), Duration::ZERO);
    }
    let is_slow = run.last_took >= term.setup.policy.limits.max_run_time / 2;
    let lane = if is_slow { &lanes.slow } else { &lanes.quick }.acquire().await;
    let _place = lanes.all.acquire().await;
    let make_way = async {
        sleep(QUICK).await;
        let _kept = lane.ok().filter(|_| is_slow);
        std::future::pending().await
    };
    let started = Instant::now();
    let outcome = tokio::select! {
        outcome = read(term, run) => outcome,
        never = make_way => never,
    };
    let status = &mut term.setup.handle.state().status;
    status.runs += 1;
    status.run_failures += u64::from(!matches!(outcome, Outcome::Rows(_)));
    (outcome, started.elapsed())
}

async fn read(term: &Term, Run { find, after, .. }: &Run) -> Outcome {
    let setup = &term.setup;
    let (action, time) = (format!("query {}", find.namespace), setup.policy.limits.max_run_time);
    let call = setup.mongo.call(&action, time.saturating_add(ANSWER_TIME), |client| {
        rows(client, find, *after, time, term.max_result_size)
    });
    match call.await {
        // A view may have taken the name since the registration, and could show any collection.
        Ok(Ok(rows)) if after.is_none() => match check_kind(&setup.mongo, &find.namespace).await {
            Ok(kind) => kind.map_or_else(Outcome::Failed, |()| Outcome::Rows(rows)),
            Err(_) => Outcome::Interrupted,
        },
        Ok(Ok(rows)) => Outcome::Rows(rows),
        Ok(Err(failure)) => Outcome::Failed(failure),
        Err(error) if is_passing(&error) => {
            setup.handle.complain(&error.into());
            Outcome::Interrupted
        }
        Err(error) if error.code() == Some(MAX_TIME_EXPIRED) => Outcome::Hindered(Failure::new(
            Code::QueryTimedOut,
            format!("the query ran for more than {time:?}; add an index, or narrow it"),
        )),
        Err(error) => {
            let failure = Failure::new(Code::QueryFailed, error.to_string());
            match error.code() {
                Some(code) if MALFORMED.contains(&code) => Outcome::Failed(failure),
                _ => Outcome::Hindered(failure),
            }
        }
    }
}

fn is_passing(error: &LinkError) -> bool {
    match error.code() {
        // It is also the code of a login that has ended, as in a rotation.
        Some(UNAUTHORIZED) => Fault::from(error.clone()).class() == FaultClass::Transient,
        code => code.is_none_or(|code| PASSING.contains(&code)),
    }
}

/// Reads only what a majority has, since no change would tell of a write that is rolled back.
async fn rows(
    client: Client,
    find: &Find,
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
        .read_concern(ReadConcern::majority())
        .selection_criteria(SelectionCriteria::from(ReadPreference::Primary))
        .comment(Bson::from("queryd"))
        .build();
    let Namespace { database, collection } = &find.namespace;
    let collection = client.database(database).collection::<RawDocumentBuf>(collection);
    let query = collection.find(find.filter.clone()).with_options(options);
    let mut cursor = query.session(&mut session).await?;
    let (mut rows, mut size) = (Vec::new(), 0);
    while cursor.advance(&mut session).await? {
        let row = match row(cursor.current()) {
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

fn row(document: &RawDocument) -> Result<Row, Box<dyn std::error::Error + Send + Sync>> {
    let mut id = None;
    if let [Some(value)] = Fields::of(document).pick(["_id"]) {
        let mut json = Vec::new();
        write_json(&mut json, value, JsonStyle::Extended)?;
        id = Some(RawValue::from_string(String::from_utf8(json)?)?);
    }
    let json = String::from_utf8(to_json(document, JsonStyle::Extended)?)?;
    Ok(Row { id, document: RawValue::from_string(json)? })
}
