//! Looks at a database to propose the keys of a new feed.

use dispatcher_config::{Config, Keys};
use dispatcher_core::Fault;
use dispatcher_mongo_history::Shape;
use dispatcher_mongo_link::{LinkError, MongoLink, NamespaceKind};
use serde::Deserialize;

use crate::keys::{Content, check_database_name};

/// The most collections that are searched for an event store or an outbox.
const MAX_SEARCHED: usize = 200;
/// The most names that a message lists.
const MAX_LISTED: usize = 20;
/// The name in the sample configs.
const COMMITS_EXCHANGE: &str = "tw.commits.exchange";

/// The keys that a feed's config still lacks, chosen by what its database holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Proposal {
    /// What the collection holds and what the feed will publish, as a sentence.
    pub summary: String,
    /// Dotted keys and their values.
    pub values: Vec<(&'static str, String)>,
    /// Whether the feed publishes an outbox.
    pub is_outbox: bool,
}

/// The keys of `[feed]` that a proposal depends on.
#[derive(Deserialize)]
struct Given {
    database: String,
    collection: Option<String>,
    exchange: Option<String>,
    stream: Option<String>,
    #[serde(default)]
    publish: Content,
}

impl Keys for Given {}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Missing,
    Nothing,
    Commits,
    Outbox,
    Documents,
    Collections,
}

impl Proposal {
    /// Reads `[mongodb]` and `[feed]`, and two documents of each collection that is in question. It
    /// changes nothing.
    pub async fn discover(config: &Config) -> Result<Self, Fault> {
        let (link, section) = (MongoLink::from_config(config)?, config.section("feed"));
        let Given { database, collection, exchange, stream, mut publish } = section.read()?;
        check_database_name(&section, &database)?;
        if let Some(collection) = &collection {
            MongoLink::check_collection_name(&section, "collection", collection)?;
        }
        link.deployment().await?;
        link.require_database(&database).await?;

        let mut values = Vec::new();
        let collection = match collection {
            Some(collection) => collection,
            None if publish == Content::Changes || section.origin("collections").is_some() => {
                values.push(("feed.collection", "*".to_owned()));
                "*".to_owned()
            }
            None => {
                let found = only_source(&link, &database).await?;
                values.push(("feed.collection", found.clone()));
                found
            }
        };
        let holds = match &*collection {
            "*" => Holds::Collections,
            name if link.require_collection(&database, name).await? == NamespaceKind::Missing => {
                Holds::Missing
            }
            name => sample(&link, &database, name)
                .await
                .map_err(|error| error.needing(&format!("the action find on {database}.{name}")))?,
        };
        let found = match holds {
            Holds::Commits => "is an event store",
            Holds::Outbox => "is an outbox",
            Holds::Documents if publish == Content::Outbox => "has documents of its own shape",
            Holds::Documents => "is not an event store",
            Holds::Collections => "is the whole database",
            Holds::Nothing => "is empty",
            Holds::Missing => "does not exist yet",
        };
        let found = format!("{database}.{collection} {found}");
        if section.origin("publish") == Some("default") {
            match holds {
                Holds::Outbox | Holds::Nothing | Holds::Missing
                    if holds == Holds::Outbox || is_named_as_outbox(&collection) =>
                {
                    publish = Content::Outbox;
                    values.push(("feed.publish", "outbox".to_owned()));
                }
                Holds::Documents if is_named_as_outbox(&collection) => {
                    return Err(Fault::config(format!("{database}.{collection} is named as an outbox, but its documents have an unknown shape")).with_fix(
                        "set the variable DISPATCHERD_FEED__PUBLISH to outbox, and name its fields \
                         with variables such as DISPATCHERD_FEED__OUTBOX__BODY=/data and \
                         DISPATCHERD_FEED__OUTBOX__KEY=/orderId",
                    ));
                }
                Holds::Documents | Holds::Collections => {
                    publish = Content::Changes;
                    values.push(("feed.publish", "changes".to_owned()));
                }
                // An event store needs a unique index that would break any other application.
                Holds::Nothing | Holds::Missing if !is_named_by_tapeworm(&collection) => {
                    return Err(Fault::config(format!("{found}, so its purpose is unknown")).with_fix(
                        "set the variable DISPATCHERD_FEED__PUBLISH to commits for an event store, \
                         to outbox for an outbox, or to changes for any other collection",
                    ));
                }
                _ => {}
            }
        }
        if exchange.is_none() && stream.is_none() {
            let name = match publish {
                Content::Commits => COMMITS_EXCHANGE.to_owned(),
                Content::Events | Content::Outbox => format!("{database}.events"),
                Content::Changes => format!("{database}.changes"),
            };
            values.push(("feed.exchange", name));
        }
        let each = match publish {
            Content::Commits => "commit",
            Content::Events | Content::Outbox => "event",
            Content::Changes => "insert, update and delete",
        };
        let summary = format!("{found}. The feed publishes each {each}.");
        Ok(Self { summary, values, is_outbox: publish == Content::Outbox })
    }
}

async fn only_source(link: &MongoLink, database: &str) -> Result<String, Fault> {
    let mut names = link.collection_names(database).await?;
    names.retain(|name| !name.starts_with("system."));
    names.sort();
    let choose = |problem: String, names: &[String]| {
        let more = if names.len() > MAX_LISTED { ", and others" } else { "" };
        let listed = names[..names.len().min(MAX_LISTED)].join(", ");
        Fault::config(problem).with_fix(format!(
            "pass --collection with one of {listed}{more}, or with '*' for the changes of all"
        ))
    };
    if names.is_empty() {
        return Err(Fault::config(format!(
            "the database {database:?} has no collection that this user may see"
        ))
        .with_fix("check --database, or pass --collection with the name that it will have"));
    } else if names.len() > MAX_SEARCHED {
        let problem = format!("the database {database:?} has too many collections to search");
        return Err(choose(problem, &names));
    }
    let mut stores = Vec::new();
    for name in &names {
        match sample(link, database, name).await {
            Ok(Holds::Commits | Holds::Outbox) => stores.push(name.clone()),
            Ok(Holds::Nothing) if is_named_by_tapeworm(name) || is_named_as_outbox(name) => {
                stores.push(name.clone())
            }
            Err(error) if !error.is_refusal() => return Err(error.into()),
            _ => {}
        }
    }
    match &*stores {
        [store] => Ok(store.clone()),
        [] => Err(choose(
            format!("no collection of {database:?} holds commits or is an outbox"),
            &names,
        )),
        _ => Err(choose(
            format!("several collections of {database:?} hold commits or are outboxes"),
            &stores,
        )),
    }
}

async fn sample(link: &MongoLink, database: &str, collection: &str) -> Result<Holds, LinkError> {
    Ok(match Shape::read(link, database, collection).await? {
        Shape::Empty => Holds::Nothing,
        Shape::Commits => Holds::Commits,
        Shape::Outbox => Holds::Outbox,
        _ => Holds::Documents,
    })
}

fn is_named_by_tapeworm(collection: &str) -> bool {
    collection.starts_with("tw_") && collection.ends_with("_commits")
}

fn is_named_as_outbox(collection: &str) -> bool {
    collection.to_lowercase().contains("outbox")
}
