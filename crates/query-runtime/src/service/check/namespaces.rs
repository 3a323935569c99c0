//! Checks what the allowed patterns match, the MongoDB user's privileges, and the feed.

use std::collections::BTreeSet;

use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_config::{Finding, Verdict};
use dispatcher_core::{Fault, Source};
use dispatcher_mongo_link::{MongoLink, NamespaceKind, Privilege, Privileges};
use dispatcher_query::{Namespace, Pattern, Policy};
use futures_util::{StreamExt, stream};

use crate::service::catalog::check_kind;
use crate::service::feeds::MAX_DATABASES;
use crate::service::setup::Setup;

const ALLOW: &str = "allow";
const FEED: &str = "feed";
const CONCURRENCY: usize = 16;

/// The database and the name of each collection that the privileges must cover. The name is `None`
/// for a database in which a pattern matches nothing yet.
type Allowed = BTreeSet<(String, Option<String>)>;

pub(super) async fn check(setup: &Setup) -> Vec<Finding> {
    let policy = &setup.policy;
    let (mut patterns, mut allowed) = (Vec::new(), Allowed::new());
    for pattern in &policy.allowed {
        let finding = check_pattern(&setup.mongo, policy, pattern, &mut allowed).await;
        patterns.push(finding.unwrap_or_else(|fault| {
            Finding::of_fault(Verdict::Skip, ALLOW, &fault.with_context(pattern))
        }));
    }
    let mut databases = Vec::from_iter(allowed.iter().map(|(database, _)| database.as_str()));
    databases.dedup();

    let registry = &setup.registry;
    let mut needed = vec![
        Privilege::new(
            &registry.database,
            &registry.collection,
            &["find", "insert", "update", "remove"],
        ),
        Privilege::new(
            &registry.database,
            &registry.state_collection,
            &["find", "insert", "update"],
        ),
    ];
    let feeds = if setup.has_own_feed {
        needed.extend(databases.iter().flat_map(|name| ChangeStreamSource::privileges(name, None)));
        check_feeds(&setup.mongo, policy, &databases).await
    } else {
        needed.extend(allowed.iter().filter_map(|(database, collection)| {
            Some(Privilege::new(database, collection.as_ref()?, &["find"]))
        }));
        let untested =
            "not tested: whether the external feed publishes the allowed collections' changes";
        vec![Finding::new(Verdict::Skip, FEED, untested)]
    };
    let privileges = Privileges::check(&Privileges::read(&setup.mongo).await, &needed, "queryd");
    [vec![privileges], patterns, feeds].concat()
}

/// Adds what the pattern matches to `allowed`.
async fn check_pattern(
    mongo: &MongoLink,
    policy: &Policy,
    pattern: &Pattern,
    allowed: &mut Allowed,
) -> Result<Finding, Fault> {
    let warn = |detail: String| Finding::new(Verdict::Warn, ALLOW, detail);
    // A pattern matches its own text, so only an internal name is refused here.
    let written @ Namespace { database, collection } = pattern.as_namespace();
    if let Err(refusal) = policy.check_namespace(written) {
        return Ok(warn(refusal.message).with_fix("remove it from queries.allow"));
    }
    let is_exact = !database.contains('*') && !collection.contains('*');
    let databases = if database.contains('*') {
        mongo.databases().await?
    } else {
        allowed.insert((database.clone(), is_exact.then(|| collection.clone())));
        vec![database.clone()]
    };
    if is_exact && let Err(refusal) = check_kind(mongo, written).await? {
        return Ok(warn(refusal.message).with_fix("allow the collection that holds its documents"));
    }
    let (mut collections, mut others) = (0, BTreeSet::new());
    for database in databases.iter().filter(|name| pattern.matches_database(name)) {
        for (collection, kind) in mongo.namespaces(database).await? {
            let namespace = Namespace { database: database.clone(), collection };
            if !pattern.matches(&namespace) || policy.check_namespace(&namespace).is_err() {
                continue;
            }
            if matches!(kind, NamespaceKind::View | NamespaceKind::TimeSeries) {
                others.insert(namespace.to_string());
            } else {
                allowed.insert((namespace.database, Some(namespace.collection)));
                collections += 1;
            }
        }
    }
    let unfit = others.first().map(|first| {
        format!(
            "; views and time series cannot be queried, and it matches {}, such as {first}",
            others.len()
        )
    });
    let unfit = unfit.unwrap_or_default();
    if collections > 0 {
        let plural = if collections == 1 { "" } else { "s" };
        let detail = format!("{pattern} matches {collections} collection{plural}{unfit}");
        return Ok(Finding::new(Verdict::Ok, ALLOW, detail));
    }
    let missing =
        if is_exact { mongo.missing_collection(database, collection).await } else { None };
    let detail = missing.unwrap_or_else(|| format!("{pattern} matches no collection yet{unfit}"));
    Ok(warn(detail).with_fix(
        "check its spelling, where * is the only wildcard, and that the MongoDB user has the \
         action find there",
    ))
}

/// Opens a change stream on each database, up to as many as the service can watch.
async fn check_feeds(mongo: &MongoLink, policy: &Policy, databases: &[&str]) -> Vec<Finding> {
    let tried = &databases[..databases.len().min(MAX_DATABASES)];
    let checks = Vec::from_iter(tried.iter().map(|name| check_feed(mongo, policy, name)));
    let mut findings: Vec<_> = stream::iter(checks).buffered(CONCURRENCY).collect().await;
    if databases.len() > tried.len() {
        let detail = format!(
            "{} databases are allowed, and queryd watches at most {MAX_DATABASES} at a time; not \
             tested: the change streams of the others",
            databases.len()
        );
        findings.push(Finding::new(Verdict::Skip, FEED, detail));
    }
    findings
}

async fn check_feed(mongo: &MongoLink, policy: &Policy, database: &str) -> Finding {
    let mut source =
        ChangeStreamSource::invalidations(mongo, database, &policy.collections_regex(database));
    source.silence();
    let read = async {
        let now = source.now().await?;
        source.open(&now).await?;
        source.read(1).await.map(drop)
    };
    let mut finding = match read.await {
        Ok(()) => Finding::new(Verdict::Ok, FEED, "reads the database's change stream"),
        Err(fault) => Finding::of_fault(Verdict::Fail, FEED, &fault),
    };
    finding.feed = Some(database.to_owned());
    finding
}
