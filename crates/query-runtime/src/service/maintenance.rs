//! What the active instance does without a client's request.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::Fault;
use dispatcher_query::engine;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::registrar::Registrar;
use super::registry::Statistics;
use super::session::LeaderSession;

const INTERVAL: Duration = Duration::from_millis(500);

/// Removes expired queries, and fails once an exchange is gone.
pub(super) async fn expire(
    session: &LeaderSession,
    registrar: &Mutex<Registrar>,
) -> Result<Infallible, Fault> {
    loop {
        registrar.lock().await.remove_expired().await?;
        session.check_exchanges().await?;
        sleep(INTERVAL).await;
    }
}

/// Carries out operators' commands. A read or a report that fails is tried again.
pub(super) async fn answer_commands(
    session: &LeaderSession,
    registrar: &Mutex<Registrar>,
) -> Result<Infallible, Fault> {
    let (setup, stored) = (&session.setup, &session.registry);
    let warn = |fault: &Fault| setup.handle.warn(fault);
    loop {
        sleep(INTERVAL).await;
        let command = setup.registry.open_command(&setup.mongo).await.inspect_err(warn);
        let Ok(Some(number)) = command else { continue };
        let keys = {
            let mut registrar = registrar.lock().await;
            let Ok(marked) = stored.marked().await.inspect_err(warn) else { continue };
            registrar.remove_marked(marked).await?;
            registrar.keys()
        };
        let report = async {
            stored.store_statistics(&statistics(session, keys)).await?;
            setup.registry.close_command(&setup.mongo, number).await
        };
        let _ = report.await.inspect_err(warn);
    }
}

/// A query that is not served has none.
fn statistics(session: &LeaderSession, keys: Vec<String>) -> Vec<(String, Option<Statistics>)> {
    let (served, now) = session.engine.inspect(|engine, now| (engine.statistics(), now));
    let (served, clock) = (HashMap::<_, _>::from_iter(served), DateTime::now());
    let to_stored = |it: &engine::Statistics| Statistics {
        runs: it.runs,
        last_run_at: it.last_run.map(|(at, _)| {
            clock.saturating_add_millis(-(now.saturating_sub(at).as_millis() as i64))
        }),
        last_run_micros: it.last_run.map(|(_, took)| took.as_micros() as u64),
        documents: it.size.map(|(rows, _)| rows as u64),
        bytes: it.size.map(|(_, bytes)| bytes as u64),
        error: it.error,
        is_by_value: it.is_by_value,
    };
    keys.into_iter().map(|key| (key.clone(), served.get(&*key).map(to_stored))).collect()
}
