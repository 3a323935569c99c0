//! What a name stands for, and whether a feed can follow it.
//!
//! A user with any privilege on a collection may ask all of this.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use bson::{Bson, RawDocumentBuf, doc, rawdoc};
use dispatcher_core::Fault;

use crate::{Cursor, LinkError, MongoLink};

const MAX_SUGGESTIONS: usize = 3;
/// How many typing mistakes a database's name may be away from a suggested one.
const MAX_TYPOS: usize = 2;
/// A list of this many databases is reused, since the feed of each one would otherwise read it.
const LONG_LIST: usize = 200;
const LIST_LIFETIME: Duration = Duration::from_secs(1);

/// What a name in a database stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NamespaceKind {
    /// An ordinary, capped, clustered or sharded collection.
    Collection,
    /// A view.
    View,
    /// A time series collection.
    TimeSeries,
    /// Nothing, or nothing that the user has a privilege on.
    Missing,
    /// The user may not ask, or the server names a kind that is new.
    Unknown,
}

impl NamespaceKind {
    fn of(listed: &RawDocumentBuf) -> Self {
        match listed.get_str("type") {
            Ok("collection") => Self::Collection,
            Ok("view") => Self::View,
            Ok("timeseries") => Self::TimeSeries,
            _ => Self::Unknown,
        }
    }
}

impl MongoLink {
    /// What `name` stands for now.
    pub async fn namespace_kind(
        &self,
        database: &str,
        name: &str,
    ) -> Result<NamespaceKind, LinkError> {
        match self.list_names(database, rawdoc! { "name": name }).await {
            Err(error) if error.is_refusal() => Ok(NamespaceKind::Unknown),
            listed => Ok(listed?.first().map_or(NamespaceKind::Missing, |(_, kind)| *kind)),
        }
    }

    /// Like [`namespace_kind`](Self::namespace_kind), but a name whose writes can never be followed
    /// is a fatal fault. A collection that may yet be created is not.
    pub async fn require_collection(
        &self,
        database: &str,
        name: &str,
    ) -> Result<NamespaceKind, Fault> {
        let refuse = |cause: &str, fix: &str| {
            Err(Fault::fatal(format!("{database}.{name} {cause}"))
                .with_fix(fix)
                .with_summary("its collection is of a kind that cannot be followed"))
        };
        if matches!(database, "local" | "config") || name.starts_with("system.") {
            let cause = "is reserved for MongoDB's own use, and its writes cannot be followed";
            return refuse(cause, "name a collection of your application");
        }
        match self.namespace_kind(database, name).await.map_err(LinkError::into_read_fault)? {
            NamespaceKind::View => refuse(
                "is a view, and MongoDB records no writes under a view's name",
                "name the collection that the view is on",
            ),
            NamespaceKind::TimeSeries => refuse(
                "is a time series collection, whose inserts MongoDB does not record one by one",
                "keep the documents in an ordinary collection, and name that one",
            ),
            NamespaceKind::Missing if is_pattern(name) => refuse(
                "does not exist: names are literal, and patterns and lists are not supported",
                "give each collection a feed of its own, as [feeds.NAME], or for a feed of changes \
                 use the key collections; if the collection really has this name, create it first",
            ),
            NamespaceKind::Missing => {
                self.require_database(database).await.map(|()| NamespaceKind::Missing)
            }
            kind => Ok(kind),
        }
    }

    /// Fails if the database cannot be created, because another has its name in a different case.
    pub async fn require_database(&self, database: &str) -> Result<(), Fault> {
        let names = self.database_names().await;
        match names.iter().find(|name| name.eq_ignore_ascii_case(database)) {
            Some(existing) if !names.iter().any(|name| name == database) => {
                Err(Fault::fatal(format!(
                    "the database {database:?} cannot exist beside {existing:?}, which differs only \
                     in case"
                ))
                .with_fix(format!("set database = {existing:?}"))
                .with_summary("its database is misspelt"))
            }
            _ => Ok(()),
        }
    }

    /// The collections that the user has any privilege on, without the views.
    pub async fn collection_names(&self, database: &str) -> Result<Vec<String>, LinkError> {
        let mut listed = self.namespaces(database).await?;
        listed.retain(|(_, kind)| *kind == NamespaceKind::Collection);
        Ok(listed.into_iter().map(|(name, _)| name).collect())
    }

    /// Each name that the user has any privilege on, with what it stands for.
    pub async fn namespaces(
        &self,
        database: &str,
    ) -> Result<Vec<(String, NamespaceKind)>, LinkError> {
        self.list_names(database, RawDocumentBuf::new()).await
    }

    /// The databases that the user has any privilege on.
    pub async fn databases(&self) -> Result<Vec<String>, LinkError> {
        let list = doc! { "listDatabases": 1, "nameOnly": true, "authorizedDatabases": true };
        let reply = self.probe("list the databases", "admin", list).await?;
        let listed = reply.get_array("databases").into_iter().flatten();
        let names = listed.filter_map(Bson::as_document).flat_map(|one| one.get_str("name"));
        Ok(names.map(str::to_owned).collect())
    }

    /// A warning with similar names, if the collection is known not to exist.
    pub async fn missing_collection(&self, database: &str, collection: &str) -> Option<String> {
        let listed = self.namespaces(database).await.ok()?;
        let mut names: Vec<String> = listed.into_iter().map(|(name, _)| name).collect();
        if names.iter().any(|name| name == collection) {
            return None;
        }
        let similarity =
            |name: &String| strsim::jaro_winkler(&name.to_lowercase(), &collection.to_lowercase());
        names.retain(|name| similarity(name) > 0.7);
        names.sort_by(|a, b| similarity(b).total_cmp(&similarity(a)));
        names.truncate(MAX_SUGGESTIONS);
        // A misspelt database exists too, once the feed has put its checkpoint there.
        for other in self.similar_databases(database).await {
            if let Ok(NamespaceKind::Collection) = self.namespace_kind(&other, collection).await {
                names.push(format!("{other}.{collection}"));
            }
        }
        let similar = suggesting(&names);
        Some(format!("the collection {database}.{collection} does not exist yet{similar}"))
    }

    /// A warning for a feed of a whole database, if that has time series collections, or has no
    /// collection apart from those that the feed leaves out.
    pub async fn database_warning(
        &self,
        database: &str,
        is_excluded: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let mut listed = self.namespaces(database).await.ok()?;
        listed.retain(|(name, _)| !name.starts_with("system.") && !is_excluded(name));
        if listed.is_empty() {
            let similar = suggesting(&self.similar_databases(database).await);
            return Some(format!(
                "the database {database} has no collection to watch yet{similar}"
            ));
        }
        listed.retain(|(_, kind)| *kind == NamespaceKind::TimeSeries);
        let (first, _) = listed.iter().min_by_key(|(name, _)| name)?;
        Some(format!(
            "MongoDB reports no changes of time series collections, so none are sent; the database \
             {database} has {}, such as {first:?}",
            listed.len()
        ))
    }

    async fn list_names(
        &self,
        database: &str,
        filter: RawDocumentBuf,
    ) -> Result<Vec<(String, NamespaceKind)>, LinkError> {
        let mut cursor = Cursor::new(self, database, "list the collections".to_owned());
        // Only in this form does it need no privilege of its own.
        let list = rawdoc! {
            "listCollections": 1, "filter": filter, "nameOnly": true, "authorizedCollections": true,
        };
        let listed = cursor.read_all(list).await?;
        let name = |entry: &RawDocumentBuf| entry.get_str("name").ok().map(str::to_owned);
        Ok(listed.iter().filter_map(|one| Some((name(one)?, NamespaceKind::of(one)))).collect())
    }

    /// They only improve a message, so a failure gives none.
    async fn database_names(&self) -> Arc<[String]> {
        let listed = || self.listed_databases.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, names)) = listed().as_ref().filter(|(at, _)| at.elapsed() < LIST_LIFETIME) {
            return Arc::clone(names);
        }
        let names: Arc<[String]> = self.databases().await.unwrap_or_default().into();
        *listed() = (names.len() >= LONG_LIST).then(|| (Instant::now(), Arc::clone(&names)));
        names
    }

    async fn similar_databases(&self, database: &str) -> Vec<String> {
        let typos = |name: &String| {
            strsim::damerau_levenshtein(&name.to_lowercase(), &database.to_lowercase())
        };
        let mut names = self.database_names().await.to_vec();
        names.retain(|name| name != database && typos(name) <= MAX_TYPOS);
        names.sort_by_key(typos);
        names.truncate(MAX_SUGGESTIONS);
        names
    }
}

/// Whether a name looks like a glob, a regular expression, a template or a list.
fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?', '{', '[', '|', '^', ','])
}

fn suggesting(names: &[String]) -> String {
    let label = if names.is_empty() { "" } else { "; similar names: " };
    format!("{label}{}", names.join(", ").escape_debug())
}
