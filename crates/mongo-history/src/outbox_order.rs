//! Whether a scan of an outbox can keep each key's order.

use bson::doc;
use dispatcher_core::{Fault, OutboxFields, Pointer, StorageOrder};
use dispatcher_mongo_link::{Deployment, MongoLink};

use crate::catalog::Catalog;
use crate::hints::{LACKS_INDEX, is_bad_hint, is_set, quoted};
use crate::index::index_keys;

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
    let risk = if catalog.link.deployment().await?.sharded {
        OrderRisk::Sharded
    } else if catalog.is_clustered().await? {
        OrderRisk::Clustered
    } else {
        OrderRisk::FutureElection
    };
    if let Some(order) = &fields.order {
        let index = choose_index(catalog, order, matches!(risk, OrderRisk::FutureElection)).await?;
        return Ok(OutboxConcerns { index: index.err(), order: None });
    }
    let risk = (fields.key.is_some() && !fields.accept_unordered_replay).then_some(risk);
    Ok(OutboxConcerns { index: None, order: risk.map(|risk| risk.into_fault(catalog, None)) })
}

/// Why a scan may not give the documents of a key in the order of their insertion.
#[derive(Clone, Copy, Debug)]
pub(crate) enum OrderRisk {
    Sharded,
    Clustered,
    Restored,
    /// There has been an election since some of the documents were inserted.
    Election,
    /// The order is known now, and would be unknown after an election.
    FutureElection,
    /// A document lacks the order field, and an earlier one of its key has it.
    MissingField,
}

/// `None` if the undelivered documents are stored in the order of their insertion.
pub(crate) fn order_risk(
    deployment: &Deployment,
    has_record_ids: bool,
    known: Option<StorageOrder>,
) -> Option<OrderRisk> {
    match known {
        _ if deployment.sharded => Some(OrderRisk::Sharded),
        _ if !has_record_ids => Some(OrderRisk::Clustered),
        Some(StorageOrder::Restored) => Some(OrderRisk::Restored),
        _ => (!is_one_term(deployment, known)).then_some(OrderRisk::Election),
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

impl OrderRisk {
    /// `order` is the order field, which the documents in question lack.
    pub(crate) fn into_fault(self, catalog: &Catalog, order: Option<&Pointer>) -> Fault {
        let why = match self {
            Self::Sharded => "a sharded cluster does not keep the order of insertion",
            Self::Clustered => "a clustered collection is stored in the order of _id",
            Self::Restored => "they were restored from a dump, which can reorder them",
            Self::Election => {
                "MongoDB has had a failover or a restart, which can change the order in which they \
                 are stored"
            }
            Self::MissingField => {
                "a replay would send them before the earlier documents that have it"
            }
            Self::FutureElection => {
                "no order field is set, so a replay halts if MongoDB has had a failover or a \
                 restart while the feed was behind"
            }
        };
        let (which, fix) = match order {
            Some(field) => {
                (format!(" that lack {field}"), format!("give each document the field {field}"))
            }
            None => (
                String::new(),
                "set outbox.order to a field whose value rises with each document of a key"
                    .to_owned(),
            ),
        };
        let cause = match self {
            Self::FutureElection => why.to_owned(),
            _ => format!(
                "a replay cannot keep each key's order among the documents of {catalog}{which}: {why}"
            ),
        };
        Fault::fatal(cause)
            .with_fix(format!(
                "{fix}, or set outbox.accept_unordered_replay = true if consumers can take a key's \
                 documents out of order"
            ))
            .with_summary(
                "a replay cannot keep each key's order, and needs the setting outbox.order",
            )
    }
}

/// The fields of the index that a scan by `order` follows. The inner fault says why there is none,
/// and the outer one why that is not known.
///
/// Equal values are in the order of their record ids. Where a scan cannot use those, an index that
/// also has `_id` lets it resume among equal values.
pub(crate) async fn choose_index(
    catalog: &Catalog,
    order: &Pointer,
    uses_record_ids: bool,
) -> Result<Result<Vec<String>, Fault>, Fault> {
    let Some(path) = order.query_path() else {
        return Ok(Err(Fault::fatal(format!("MongoDB cannot sort by the field {order}"))
            .with_fix("set outbox.order to a field outside any array, whose name has no dot and no leading $")));
    };
    let mut candidates = vec![vec![path.clone()]];
    if path != "_id" {
        candidates.insert(usize::from(uses_record_ids), vec![path, "_id".to_owned()]);
    }
    let keys = Vec::from_iter(candidates[0].iter().map(|path| format!("{}: 1", quoted(path))));
    let (database, name) = (quoted(&catalog.database), quoted(&catalog.name));
    let create = format!(
        "run db.getSiblingDB({database}).getCollection({name}).createIndex({{ {} }}) in mongosh",
        keys.join(", ")
    );
    let (mut problem, mut fix) =
        ("is missing, hidden, still being built, or there twice", create.clone());
    for paths in candidates {
        let keys = index_keys(&paths, 1);
        let plan = match catalog.explain(doc! { "hint": &keys, "sort": &keys }).await {
            Err(error) if is_bad_hint(&error) => continue,
            plan => plan.map_err(|error| catalog.needing_find(error))?,
        };
        let has = |flag| plan.stages("IXSCAN").iter().any(|scan| is_set(scan, flag));
        (problem, fix) = if has("isPartial") || has("isSparse") {
            let problem = "is partial or sparse, so a replay would leave documents out";
            (problem, format!("drop that index, and {create}"))
        } else if has("isMultiKey") {
            let fix = "set outbox.order to a field that holds one value";
            ("lists arrays, which have no single order", fix.to_owned())
        } else if !plan.stages("SORT").is_empty() {
            ("has another collation than the collection", format!("drop that index, and {create}"))
        } else {
            return Ok(Ok(paths));
        };
    }
    Ok(Err(Fault::fatal(format!("cannot scan {catalog}: its index on {order} {problem}"))
        .with_fix(fix)
        .with_summary(LACKS_INDEX)))
}
