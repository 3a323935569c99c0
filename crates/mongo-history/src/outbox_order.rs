//! Whether a scan of an outbox can keep each key's order.

use bson::doc;
use dispatcher_core::{Fault, OutboxFields, Pointer, StorageOrder};
use dispatcher_mongo_link::{Deployment, MongoLink};

use crate::catalog::Catalog;
use crate::hints::{is_bad_hint, is_set, quoted};

/// What would halt a replay of an outbox.
#[derive(Debug)]
#[non_exhaustive]
pub struct OutboxConcerns {
    /// The index of the `order` field is missing or unfit.
    pub index: Option<Fault>,
    /// No `order` field is set, and the order of insertion is unknown or can become so.
    pub order: Option<Fault>,
}

/// Looks for what would halt a replay of an outbox.
///
/// # Errors
///
/// The failure to ask.
pub async fn check_outbox(
    link: &MongoLink,
    database: &str,
    collection: &str,
    fields: &OutboxFields,
) -> Result<OutboxConcerns, Fault> {
    concerns(&Catalog::of_outbox(link.clone(), database, collection), fields).await
}

pub(crate) async fn concerns(
    catalog: &Catalog,
    fields: &OutboxFields,
) -> Result<OutboxConcerns, Fault> {
    if let Some(order) = &fields.order {
        return Ok(OutboxConcerns {
            index: require_index(catalog, order).await?.err(),
            order: None,
        });
    }
    let deployment = catalog.link.deployment().await?;
    let why = if fields.key.is_none() || fields.accept_unordered_replay {
        None
    } else if deployment.sharded {
        Some(BEHIND_MONGOS)
    } else if catalog.is_clustered().await? {
        Some(CLUSTERED)
    } else {
        (!deployment.has_one_member)
            .then_some("after a failover, the new primary has stored them in another order")
    };
    Ok(OutboxConcerns { index: None, order: why.map(|why| no_order(catalog, None, why)) })
}

const BEHIND_MONGOS: &str = "a sharded cluster does not tell in which order they were inserted";
const CLUSTERED: &str = "a clustered collection stores them in the order of their _id";

/// Why the order of storage may not be that of insertion, or `None` if it is.
pub(crate) fn storage_order_doubt(
    deployment: &Deployment,
    has_record_ids: bool,
    known: Option<StorageOrder>,
) -> Option<&'static str> {
    match known {
        _ if deployment.sharded => Some(BEHIND_MONGOS),
        _ if !has_record_ids => Some(CLUSTERED),
        Some(StorageOrder::Restored) => Some("they were restored from a dump, which reorders them"),
        _ if deployment.has_one_member || is_one_term(deployment, known) => None,
        _ => Some(
            "there may have been a failover since they were inserted, and the new primary stores \
             them in another order",
        ),
    }
}

/// Whether the present primary has inserted all the undelivered documents itself.
pub(crate) fn is_one_term(deployment: &Deployment, known: Option<StorageOrder>) -> bool {
    match known {
        Some(StorageOrder::SinceTerm { term }) => deployment.term == Some(term),
        Some(_) => false,
        None => deployment.term == Some(1),
    }
}

pub(crate) fn no_order(catalog: &Catalog, field: Option<&Pointer>, why: &str) -> Fault {
    let (which, first_fix) = match field {
        Some(field) => {
            (format!(" that lack {field}"), format!("give each document the field {field}"))
        }
        None => (
            String::new(),
            "set outbox.order to a field whose value rises with each document of a key".to_owned(),
        ),
    };
    Fault::fatal(format!(
        "a replay cannot keep each key's order among the documents of {catalog}{which}: {why}"
    ))
    .with_fix(format!(
        "{first_fix}, or set outbox.accept_unordered_replay = true if consumers can take them \
             out of order"
    ))
    .with_summary("a replay cannot keep each key's order, and needs the setting outbox.order")
}

/// The path of the `order` field. The inner fault says why its index cannot serve a scan, and the
/// outer one why that is not known.
pub(crate) async fn require_index(
    catalog: &Catalog,
    order: &Pointer,
) -> Result<Result<String, Fault>, Fault> {
    let Some(path) = order.query_path() else {
        return Ok(Err(Fault::fatal(format!("MongoDB cannot sort by the field {order}"))
            .with_fix("set outbox.order to a field whose name has no dot and no leading $")));
    };
    let collection = format!(
        "db.getSiblingDB({}).getCollection({})",
        quoted(&catalog.database),
        quoted(&catalog.name)
    );
    let create = format!("run {collection}.createIndex({{ {}: 1 }}) in mongosh", quoted(&path));
    let (problem, fix) = match catalog.explain(doc! { "hint": { &path: 1 } }).await {
        Err(error) if is_bad_hint(&error) => {
            ("is missing, hidden, still being built, or there twice", create)
        }
        plan => {
            let plan = plan.map_err(|error| catalog.needing_find(error))?;
            let scans = plan.stages("IXSCAN");
            let has = |flag| scans.iter().any(|scan| is_set(scan, flag));
            if has("isPartial") || has("isSparse") {
                (
                    "is partial or sparse, so a replay would leave documents out",
                    format!("drop that index, and {create}"),
                )
            } else if has("isMultiKey") {
                (
                    "lists arrays, which have no single order",
                    "set outbox.order to a field that holds one value".to_owned(),
                )
            } else {
                return Ok(Ok(path));
            }
        }
    };
    Ok(Err(Fault::fatal(format!("cannot scan {catalog}: its index on {order} {problem}"))
        .with_fix(fix)
        .with_summary("its collection lacks an index that a replay needs")))
}
