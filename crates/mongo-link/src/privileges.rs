//! What the MongoDB user may do. Asking the server shows a right to write without writing.

use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_core::Fault;

use crate::MongoLink;

/// Actions on a collection, which an adapter needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Privilege {
    database: String,
    collection: String,
    actions: &'static [&'static str],
}

impl Privilege {
    /// An empty `collection` is all of the database's.
    pub fn new(database: &str, collection: &str, actions: &'static [&'static str]) -> Self {
        Self { database: database.to_owned(), collection: collection.to_owned(), actions }
    }
}

/// What the user is granted.
#[derive(Debug)]
pub struct Privileges(
    /// `None` without a login, where a server allows all or nothing.
    Option<Vec<Document>>,
);

impl Privileges {
    /// Asks the server.
    pub async fn read(link: &MongoLink) -> Result<Self, Fault> {
        let call =
            link.call("list the user's privileges", Duration::from_secs(10), async |client| {
                let command = doc! { "connectionStatus": 1, "showPrivileges": true };
                let reply = client.database("admin").run_command(command).await?;
                let login = reply.get_document("authInfo")?;
                if login.get_array("authenticatedUsers")?.is_empty() {
                    return Ok(None);
                }
                let granted = login.get_array("authenticatedUserPrivileges")?;
                Ok(Some(granted.iter().filter_map(Bson::as_document).cloned().collect()))
            });
        Ok(Self(call.await?))
    }

    /// The actions of `needed` that are not granted, in words.
    pub fn lacks(&self, needed: &Privilege) -> Option<String> {
        let Privilege { database, collection, actions } = needed;
        let granted: Vec<&str> = (self.0.as_ref()?.iter())
            .filter(|privilege| covers(privilege, database, collection))
            .filter_map(|privilege| privilege.get_array("actions").ok())
            .flat_map(|actions| actions.iter().filter_map(Bson::as_str))
            .collect();
        let is_granted = |action: &&str| granted.contains(action) || granted.contains(&"anyAction");
        let missing: Vec<_> =
            actions.iter().copied().filter(|action| !is_granted(action)).collect();
        let collection = if collection.is_empty() { "*" } else { collection };
        (!missing.is_empty()).then(|| format!("{} on {database}.{collection}", missing.join(", ")))
    }
}

fn covers(privilege: &Document, database: &str, collection: &str) -> bool {
    let Ok(resource) = privilege.get_document("resource") else { return false };
    match (resource.get_str("db"), resource.get_str("collection")) {
        // "Any database" leaves out the server's own.
        (Ok(""), Ok("")) => !matches!(database, "local" | "config"),
        (Ok(db), Ok(name)) => ["", database].contains(&db) && ["", collection].contains(&name),
        _ => resource.get_bool("anyResource").unwrap_or(false),
    }
}
