//! Checks the registry: its collections, the lease and the stored queries.

use std::collections::HashMap;

use bson::DateTime;
use dispatcher_config::{Finding, Verdict};
use dispatcher_core::Fault;
use dispatcher_mongo_link::NamespaceKind;
use dispatcher_query::{Code, Failure, Namespace, request};

use crate::service::catalog::check_kind;
use crate::service::installation;
use crate::service::registry::{Registration, Registry};
use crate::service::setup::Setup;

const QUERIES: &str = "queries";

/// What a readable registry holds.
pub(super) struct Stored {
    pub(super) findings: Vec<Finding>,
    pub(super) has_active_instance: bool,
}

/// Fails if the service could not take the registry over.
pub(super) async fn check(setup: &Setup) -> Result<Stored, Fault> {
    let Setup { mongo, registry, policy, .. } = setup;
    let Registry { database, collection, .. } = registry;
    let kind = mongo.namespace_kind(database, collection).await?;
    if matches!(kind, NamespaceKind::View | NamespaceKind::TimeSeries) {
        return Err(Fault::fatal(format!("{database}.{collection} is a view or a time series"))
            .with_fix("set another registry.collection"));
    }
    let mut queries = registry.list(mongo).await?;
    installation::check_queries(registry, &queries)?;
    let lease = registry.lease(mongo).inspect().await?;
    lease.state?;

    let now = DateTime::now();
    queries.retain(|query| query.expires_at.is_none_or(|expiry| expiry > now));
    let active = lease
        .owner
        .as_ref()
        .map_or("no instance".into(), |owner| format!("the instance {owner:?}"));
    let detail =
        format!("{database}.{collection} holds {}, and {active} is active", count(queries.len()));
    let mut findings = vec![Finding::new(Verdict::Ok, "registry", detail)];
    let limit = policy.limits.max_queries;
    if queries.len() >= limit {
        let detail = format!("new queries are refused, because limits.max_queries is {limit}");
        findings.push(
            Finding::new(Verdict::Warn, QUERIES, detail)
                .with_fix("raise limits.max_queries, or remove queries with `queryd remove NAME`"),
        );
    }
    let (conflicts, others): (Vec<_>, Vec<_>) =
        queries.iter().partition(|query| query.is_in_conflict);
    findings.extend(conflicts.first().map(|first| {
        let detail = format!(
            "different queries were asked for under one name, which has stopped {}, such as {}",
            count(conflicts.len()),
            name(first)
        );
        Finding::new(Verdict::Warn, QUERIES, detail)
            .with_fix("give each client a reply_key, and free the name with `queryd remove NAME`")
    }));
    findings.extend(check_admission(setup, &others).await?);
    Ok(Stored { findings, has_active_instance: lease.owner.is_some() })
}

/// One warning for each kind of refusal, since thousands of queries may have the same.
async fn check_admission(setup: &Setup, queries: &[&Registration]) -> Result<Vec<Finding>, Fault> {
    let mut kinds: HashMap<Namespace, Option<Failure>> = HashMap::new();
    let mut refused: Vec<(Code, usize, String)> = Vec::new();
    for stored in queries {
        let refusal =
            match setup.policy.admit(stored.request.as_bytes()).map(|query| query.find.namespace) {
                Ok(namespace) if kinds.contains_key(&namespace) => kinds[&namespace].clone(),
                Ok(namespace) => {
                    let refusal = check_kind(&setup.mongo, &namespace).await?.err();
                    kinds.entry(namespace).or_insert(refusal).clone()
                }
                Err(refusal) => Some(refusal),
            };
        let Some(Failure { code, mut message, .. }) = refusal else { continue };
        if let Some((_, count, _)) = refused.iter_mut().find(|(known, ..)| *known == code) {
            *count += 1;
            continue;
        }
        // A refusal may quote the request.
        if stored.is_private {
            message = message.replace(&stored.key, "***");
        }
        refused.push((code, 1, format!("{}: {message}", name(stored))));
    }
    let warn = |(_, queries, example)| {
        let detail = format!("queryd will not serve {}, such as {example}", count(queries));
        Finding::new(Verdict::Warn, QUERIES, detail)
            .with_fix("correct the cause, or remove such queries with `queryd remove NAME`")
    };
    Ok(refused.into_iter().map(warn).collect())
}

/// A damaged request is listed under its routing key, which may be a secret reply key.
fn name(query: &Registration) -> String {
    match request::address(query.request.as_bytes()) {
        Ok(address) => format!("{:?}", address.name),
        Err(_) => "a query whose name is unreadable".to_owned(),
    }
}

fn count(queries: usize) -> String {
    format!("{queries} {}", if queries == 1 { "query" } else { "queries" })
}
