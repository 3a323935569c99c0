//! Chooses the index for a scan's queries, or says why there is none and how to get one.
//!
//! A hint makes the server use an index even if it leaves out commits that the query matches. The
//! choice needs only the action `find`. `listIndexes` tells a hidden index from a missing one.

use bson::{Bson, Document, doc};
use dispatcher_core::{ClusterTime, Fault, FaultClass};
use dispatcher_mongo_link::{LinkError, MongoLink, NamespaceKind, whole_number};
use uuid::Uuid;

use crate::catalog::Catalog;
use crate::index::Index;
use crate::{shape, span};

/// The server has no snapshot of that moment, or none at all, or it had other indexes then.
pub(crate) const NO_SNAPSHOT: [i32; 8] = [2, 27, 72, 239, 246, 250, 272, 286];
const BAD_VALUE: i32 = 2;
/// The server's code for a hint that matches several indexes.
const INDEX_NOT_FOUND: i32 = 27;

/// Checks that the collection has the indexes that a replay needs, and that each lists every
/// commit. They are never built for you, since that can take hours on a large collection.
///
/// # Errors
///
/// A fatal fault that gives the commands for the missing, hidden or unfit indexes; a transient one
/// while an index is being built; or the failure to ask.
pub async fn check_indexes(
    link: &MongoLink,
    database: &str,
    collection: &str,
) -> Result<(), Fault> {
    if link.require_collection(database, collection).await? == NamespaceKind::Missing {
        return Ok(());
    }
    choose(&Catalog::new(link.clone(), database, collection), &Index::OF_TAPEWORM).await?.map(drop)
}

/// The [`summary`](Fault::summary) of a fault that an index would cure.
pub const LACKS_INDEX: &str = "its collection lacks an index that a replay needs";

/// The options of a `find` that make it use one index.
pub(crate) type Hint = Document;

/// A hint for each of `indexes`. The inner fault says why a scan cannot run, and the outer one why
/// that is not known.
pub(crate) async fn choose(
    catalog: &Catalog,
    indexes: &[Index],
) -> Result<Result<Vec<Hint>, Fault>, Fault> {
    let (mut hints, mut causes, mut commands) = (Vec::new(), Vec::new(), Vec::new());
    for &index in indexes {
        let mut search = Search { catalog, index, unfit: None };
        if let Some(hint) = search.find().await? {
            hints.push(hint);
        } else {
            let (cause, command) = search.diagnose().await?;
            causes.push(cause);
            commands.extend(command);
        }
    }
    if causes.is_empty() {
        return Ok(Ok(hints));
    }
    // tapeworm's unique indexes would break the inserts of any other application.
    if let Err(fault) = shape::require_commits(catalog).await? {
        return Ok(Err(fault));
    }
    let (class, fix) = match commands.join("; ") {
        none if none.is_empty() => {
            (FaultClass::Transient, "wait until MongoDB has built the index".to_owned())
        }
        commands => (FaultClass::Fatal, format!("run {commands} in mongosh")),
    };
    Ok(Err(Fault::new(class, format!("cannot scan {catalog}: {}", causes.join("; ")))
        .with_fix(fix)
        .with_summary(LACKS_INDEX)))
}

/// Whether `hint` stood for an unfit index at `time`. A snapshot has the indexes of its own moment,
/// including one that has been replaced since.
pub(crate) async fn was_unfit(
    catalog: &Catalog,
    index: Index,
    hint: &Hint,
    time: ClusterTime,
) -> Result<bool, Fault> {
    let mut find = doc! { "find": &catalog.name };
    find.extend(hint.clone());
    let action = format!("examine {catalog}");
    let plan = match catalog.link.explain_at(&action, &catalog.database, find, time).await {
        // The server has no such snapshot or index, and tells the query itself so.
        Err(error) if error.code().is_some_and(|code| NO_SNAPSHOT.contains(&code)) => {
            return Ok(false);
        }
        plan => plan.map_err(|error| catalog.needing_find(error))?,
    };
    let is_unfit = |scan: &Document| Options::of_plan(scan).flaw(index, plan.collation()).is_some();
    Ok(plan.stages("IXSCAN").into_iter().any(is_unfit))
}

/// Whether a query failed because its hint matches no index, or several.
pub(crate) fn is_bad_hint(error: &LinkError) -> bool {
    // The server's text begins with the query, so a long one can push the word "hint" out of it.
    let is_of_planner =
        ["hint", "error processing query"].iter().any(|words| error.cause().contains(words));
    error.code() == Some(INDEX_NOT_FOUND) || error.code() == Some(BAD_VALUE) && is_of_planner
}

/// The search for an index with one set of keys.
struct Search<'a> {
    catalog: &'a Catalog,
    index: Index,
    /// What is wrong with the first index that has the keys and does not serve.
    unfit: Option<String>,
}

/// What matters of an index, from a plan's `IXSCAN` stage or from `listIndexes`.
struct Options<'a> {
    name: &'a str,
    is_partial: bool,
    is_sparse: bool,
    is_unique: bool,
    collation: Option<&'a Document>,
}

enum Trial {
    Fit(Hint),
    Ambiguous,
    Unusable,
}

impl Search<'_> {
    async fn find(&mut self) -> Result<Option<Hint>, Fault> {
        // Keys come before names, since shards need not agree on a name.
        for keys in self.index.key_patterns() {
            match self.try_hint(keys.clone().into()).await? {
                Trial::Fit(hint) => return Ok(Some(hint)),
                Trial::Unusable => continue,
                Trial::Ambiguous => {}
            }
            for name in self.likely_names(&keys).await? {
                if let Trial::Fit(hint) = self.try_hint(name.into()).await? {
                    return Ok(Some(hint));
                }
            }
            self.unfit.get_or_insert_with(|| {
                format!(
                    "it has several indexes {keys}, and none that is known to list every commit"
                )
            });
        }
        Ok(None)
    }

    async fn try_hint(&mut self, hint: Bson) -> Result<Trial, Fault> {
        let plan = match self.catalog.explain(doc! { "hint": &hint }).await {
            Err(error) if error.code() == Some(INDEX_NOT_FOUND) => return Ok(Trial::Ambiguous),
            Err(error) if is_bad_hint(&error) => return Ok(Trial::Unusable),
            plan => plan.map_err(|error| self.catalog.needing_find(error))?,
        };
        let mut is_simple = true;
        for scan in plan.stages("IXSCAN") {
            if !self.has_keys(scan, "keyPattern") {
                return Ok(Trial::Unusable);
            }
            let options = Options::of_plan(scan);
            if let Some(flaw) = options.flaw(self.index, plan.collation()) {
                self.unfit.get_or_insert_with(|| format!("its index {:?} {flaw}", options.name));
                return Ok(Trial::Unusable);
            }
            is_simple &= options.collation.is_none();
        }
        let mut hint = doc! { "hint": hint };
        // Under another collation than its index's, a query reads the whole index and mixes streams.
        if is_simple && plan.collation().is_some() {
            hint.insert("collation", doc! { "locale": "simple" });
        }
        Ok(Trial::Fit(hint))
    }

    /// The names that the indexes with these keys have, or may have for all that the user can see.
    async fn likely_names(&self, keys: &Document) -> Result<Vec<String>, Fault> {
        let mut names = vec![self.index.default_name(), self.spare_name()];
        if let Some(listed) = self.catalog.indexes().await? {
            let ours = listed.iter().filter(|listed| self.has_keys(&listed.spec, "key"));
            names.extend(ours.map(|listed| Options::of_spec(&listed.spec).name.to_owned()));
            return Ok(names);
        }
        // With no hint, the server offers the indexes that can answer the query in full.
        let filter = match self.index {
            Index::Token => span::with_token(Uuid::nil(), Uuid::max()),
            _ => Document::new(),
        };
        let simple = doc! { "filter": &filter, "sort": keys, "collation": { "locale": "simple" } };
        for find in [simple, doc! { "filter": filter, "sort": keys }] {
            let plan = match self.catalog.explain(find).await.map_err(LinkError::into_read_fault) {
                Err(fault) if fault.class() == FaultClass::Fatal => continue,
                plan => plan?,
            };
            let scans = plan.stages("IXSCAN").into_iter();
            names.extend(scans.map(|scan| Options::of_plan(scan).name.to_owned()));
        }
        Ok(names)
    }

    /// Why no index serves, and the command that changes that, unless waiting does.
    async fn diagnose(self) -> Result<(String, Option<String>), Fault> {
        let (database, name) = (quoted(&self.catalog.database), quoted(&self.catalog.name));
        let collection = format!("db.getSiblingDB({database}).getCollection({name})");
        let keys = self.index.keys();
        let Some(listed) = self.catalog.indexes().await? else {
            let create = self.create_call(self.unfit.is_some());
            let fields = Vec::from_iter(keys.keys().map(String::as_str)).join(",");
            let command = format!(
                "var commits = {collection}, hidden = commits.getIndexes().find(i => i.hidden && \
                 Object.keys(i.key).join() == '{fields}'); \
                 hidden ? commits.unhideIndex(hidden.name) : commits.{create}"
            );
            let cause = self.unfit.unwrap_or_else(|| {
                format!("it has no index {keys}, or that index is hidden or still being built")
            });
            return Ok((cause, Some(command)));
        };
        let plan = self.catalog.explain(doc! { "hint": Index::Oldest.keys() }).await;
        let plan = plan.map_err(|error| self.catalog.needing_find(error))?;
        let mut is_taken = false;
        for listed in listed.iter().filter(|listed| self.has_keys(&listed.spec, "key")) {
            let options = Options::of_spec(&listed.spec);
            let name = options.name;
            if options.flaw(self.index, plan.collation()).is_some() {
                is_taken = true;
            } else if is_set(&listed.spec, "hidden") {
                let command = format!("{collection}.unhideIndex({})", quoted(name));
                return Ok((format!("its index {name:?} is hidden"), Some(command)));
            } else if listed.is_building {
                return Ok((format!("its index {name:?} is still being built"), None));
            }
        }
        let command =
            format!("{collection}.{}", self.create_call(is_taken || self.unfit.is_some()));
        Ok((self.unfit.unwrap_or_else(|| format!("it has no index {keys}")), Some(command)))
    }

    /// An index that is in the way is left alone: it may be what keeps the commits unique.
    fn create_call(&self, is_beside_another: bool) -> String {
        let options = if is_beside_another {
            format!(", {{ name: '{}', collation: {{ locale: 'simple' }} }}", self.spare_name())
        } else {
            self.index.options().to_owned()
        };
        format!("createIndex({}{options})", self.index.keys().to_string().replace('"', ""))
    }

    fn spare_name(&self) -> String {
        format!("{}_replay", self.index.default_name())
    }

    /// Whether `holder[field]` is the index's keys, in any directions.
    fn has_keys(&self, holder: &Document, field: &str) -> bool {
        holder.get_document(field).is_ok_and(|keys| {
            keys.keys().eq(self.index.keys().keys())
                && keys.values().all(|direction| matches!(whole_number(direction), Some(1 | -1)))
        })
    }
}

impl<'a> Options<'a> {
    fn of_plan(scan: &'a Document) -> Self {
        Self {
            name: scan.get_str("indexName").unwrap_or_default(),
            is_partial: is_set(scan, "isPartial"),
            is_sparse: is_set(scan, "isSparse"),
            is_unique: is_set(scan, "isUnique"),
            collation: scan.get_document("collation").ok(),
        }
    }

    fn of_spec(spec: &'a Document) -> Self {
        Self {
            name: spec.get_str("name").unwrap_or_default(),
            is_partial: spec.contains_key("partialFilterExpression"),
            is_sparse: is_set(spec, "sparse"),
            is_unique: is_set(spec, "unique"),
            collation: spec.get_document("collation").ok(),
        }
    }

    /// Why this cannot serve as `index` of a collection whose collation is `default`.
    fn flaw(&self, index: Index, default: Option<&Document>) -> Option<&'static str> {
        // The ids that a unique index takes for equal are one stream to the writers too.
        let tells_streams_apart =
            self.collation.is_none() || self.collation == default && self.is_unique;
        match index {
            _ if self.is_partial => Some("is partial, so a replay would leave commits out"),
            // The others are only asked for commits that have their keys.
            Index::Date if self.is_sparse => Some("is sparse, so a replay would leave commits out"),
            Index::Stream if !tells_streams_apart => {
                Some("has a collation under which different streams can look alike")
            }
            _ => None,
        }
    }
}

/// A JavaScript string. Its quotes are single, since a log escapes double ones.
pub(crate) fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        _ if matches!(c, '\'' | '\\') || c.is_control() => c.escape_unicode().to_string(),
        _ => c.to_string(),
    };
    format!("'{}'", String::from_iter(text.chars().map(escape)))
}

/// An old index can have a number for a flag.
pub(crate) fn is_set(holder: &Document, flag: &str) -> bool {
    holder.get(flag).is_some_and(|value| {
        value.as_bool().unwrap_or_else(|| whole_number(value).is_some_and(|number| number != 0))
    })
}
