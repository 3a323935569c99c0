//! Ties a registry to the exchanges and queues that it serves, so that two installations cannot
//! share either by mistake.
//!
//! The registry has a record with an id. The broker has a marker for each name that is in use: an
//! exchange whose `alternate-exchange` holds that id. The broker refuses to declare an exchange
//! again with another value there, so declaring a marker both takes a name and checks it.

use amqprs::FieldTable;
use amqprs::channel::ExchangeDeclareArguments;
use bson::doc;
use dispatcher_amqp_link::{Error, ErrorKind, set_header};
use dispatcher_core::Fault;
use dispatcher_mongo_link::codes::DUPLICATE_KEY;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::registry::{Registration, Registry};
use super::setup::Setup;
use crate::Topology;

const KEY: &str = "installation";
const FORMAT: i32 = 1;
/// How many of the broker's earlier addresses the record keeps.
const MAX_EARLIER_ADDRESSES: usize = 32;

/// How far the registry and the broker are known to belong together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// The registry has no record yet.
    New,
    /// The record and the markers agree.
    Confirmed,
    /// The record names this broker's address, but the broker has no marker. Either it has lost
    /// its definitions, or it is another broker with the same address.
    Unmarked,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    format: i32,
    id: String,
    collection: String,
    brokers: Vec<String>,
    vhost: String,
    exchanges: Vec<String>,
}

struct Findings {
    stored: Option<Record>,
    ours: Record,
    is_marked: bool,
}

impl Findings {
    fn state(&self) -> State {
        match self {
            Self { stored: None, .. } => State::New,
            Self { is_marked: true, .. } => State::Confirmed,
            Self { is_marked: false, .. } => State::Unmarked,
        }
    }
}

/// What to do about a missing marker, if the broker has some of the others.
#[derive(Clone, Copy, PartialEq)]
enum MissingMarkers {
    Declare,
    Leave,
}

/// Fails fatally if the registry or the names belong to another installation. If the broker has
/// only some of the markers, it declares the others.
pub(super) async fn check(setup: &Setup) -> Result<State, Fault> {
    Ok(inspect(setup, MissingMarkers::Declare).await?.state())
}

/// Like [`check`], but it declares only the markers that exist, and so changes nothing.
pub(super) async fn verify(setup: &Setup) -> Result<State, Fault> {
    Ok(inspect(setup, MissingMarkers::Leave).await?.state())
}

/// Checks again, and writes what is missing. Only the holder of the lease may call it.
pub(super) async fn claim(setup: &Setup) -> Result<(), Fault> {
    let Findings { stored, mut ours, is_marked } = inspect(setup, MissingMarkers::Declare).await?;
    let names = names(&setup.topology);
    // In each order, a crash between the two steps leaves what the next instance can complete.
    match (&stored, is_marked) {
        (None, false) => {
            mark(setup, &names, &ours.id).await?;
            write(setup, None, &ours).await
        }
        (Some(stored), false) => {
            // If the old markers still exist on another broker, an instance there is now refused.
            ours.id = Uuid::new_v4().simple().to_string();
            write(setup, Some(stored), &ours).await?;
            mark(setup, &names, &ours.id).await
        }
        (Some(stored), true) if *stored == ours => Ok(()),
        (stored, true) => write(setup, stored.as_ref(), &ours).await,
    }
}

/// Fails fatally if a stored query belongs to an installation with another state collection, and so
/// with another lease.
pub(super) fn check_queries(registry: &Registry, stored: &[Registration]) -> Result<(), Fault> {
    let Registry { database, collection, state_collection } = registry;
    let mut leases = stored.iter().filter_map(|query| query.state_collection.as_ref());
    let Some(other) = leases.find(|other| *other != state_collection) else { return Ok(()) };
    Err(Fault::fatal(format!(
        "the queries in {database}.{collection} belong to the queryd whose \
         registry.state_collection is {other:?}"
    ))
    .with_fix("set registry.state_collection to that name, or set another registry.collection"))
}

/// The refusal of an instance whose registry is served from elsewhere.
pub(super) fn other_broker(setup: &Setup) -> Fault {
    foreign_registry(setup, "another broker, whose queryd holds the lease")
}

async fn inspect(setup: &Setup, missing: MissingMarkers) -> Result<Findings, Fault> {
    let stored = read(setup).await?;
    let to_mark = names_to_mark(setup, missing).await?;
    let is_marked = !to_mark.is_empty();
    let (mut brokers, vhosts): (Vec<_>, Vec<_>) = setup.broker.locations().into_iter().unzip();
    brokers.sort();
    let mut ours = Record {
        format: FORMAT,
        id: match &stored {
            Some(stored) => stored.id.clone(),
            None => first_id(setup).await?,
        },
        collection: setup.registry.collection.clone(),
        brokers,
        vhost: vhosts.into_iter().next().unwrap_or_default(),
        exchanges: names(&setup.topology)[..3].iter().map(|name| (*name).clone()).collect(),
    };
    if let Some(stored) = &stored {
        let Record { collection, brokers, vhost, exchanges, .. } = stored;
        if (collection, vhost, exchanges) != (&ours.collection, &ours.vhost, &ours.exchanges)
            || !is_marked && !brokers.iter().any(|broker| ours.brokers.contains(broker))
        {
            let whose = format!(
                "the queries in {collection:?}, for the exchanges {exchanges:?} of the virtual host \
                 {vhost:?} at {}",
                brokers.join(", ")
            );
            return Err(foreign_registry(setup, &whose));
        }
        // Each instance may reach the broker at another address.
        let earlier = brokers.iter().filter(|broker| !ours.brokers.contains(broker));
        let earlier = Vec::from_iter(earlier.take(MAX_EARLIER_ADDRESSES).cloned());
        ours.brokers.extend(earlier);
    }
    if is_marked && let Err(fault) = mark(setup, &to_mark, &ours.id).await {
        let has_changed = read(setup).await? != stored;
        return Err(if has_changed { changed() } else { fault });
    }
    Ok(Findings { stored, ours, is_marked })
}

/// The id of a new record. It is a hash of where the registry is, so that a registry which was
/// deleted gets its names back.
async fn first_id(setup: &Setup) -> Result<String, Fault> {
    let (origin, registry) = (setup.mongo.deployment().await?.origin, &setup.registry);
    // Without its unique id, the deployment could not be told from another of the same name.
    if !origin.contains('/') {
        return Ok(Uuid::new_v4().simple().to_string());
    }
    let place = [&*origin, &registry.database, &registry.collection, &registry.state_collection];
    Ok(Uuid::new_v5(&Uuid::NAMESPACE_URL, place.join("\0").as_bytes()).simple().to_string())
}

/// The names that two installations must not share. They may share the exchange of changes.
fn names(topology: &Topology) -> [&String; 5] {
    let Topology { register_exchange, remove_exchange, reply_exchange, .. } = topology;
    let Topology { register_queue, changes_queue, .. } = topology;
    [register_exchange, remove_exchange, reply_exchange, register_queue, changes_queue]
}

/// The marker's name leaves room for the id, and avoids the prefix that the broker reserves.
pub(super) fn marker(name: &str) -> String {
    let name = name.trim_start_matches("amq.");
    format!("{}.owner", &name[..name.floor_char_boundary(200)])
}

pub(super) fn markers(topology: &Topology) -> [String; 5] {
    names(topology).map(|name| marker(name))
}

/// A marker's `alternate-exchange`.
pub(super) fn alternate(marker: &str, id: &str) -> String {
    format!("{marker}.{id}")
}

/// The names whose markers are to be declared. There are none if the broker has no marker.
async fn names_to_mark(setup: &Setup, missing: MissingMarkers) -> Result<Vec<&String>, Fault> {
    let (all, mut marked) = (names(&setup.topology), Vec::new());
    for name in all {
        // Each on a new connection, because the broker closes it if the exchange is missing.
        let link = setup.broker.open("queryd markers").await?;
        match link.find_exchange(&marker(name)).await {
            Ok(()) => link.close().await,
            Err(error) if error.kind() == ErrorKind::Refused(404) => continue,
            Err(error) => return Err(marker_fault(error)),
        }
        if missing == MissingMarkers::Declare {
            return Ok(all.into());
        }
        marked.push(name);
    }
    Ok(marked)
}

async fn mark(setup: &Setup, names: &[&String], id: &str) -> Result<(), Fault> {
    let link = setup.broker.open("queryd markers").await?;
    for name in names {
        let (marker, mut table) = (marker(name), FieldTable::new());
        set_header(&mut table, "alternate-exchange", alternate(&marker, id).into())?;
        let mut exchange = ExchangeDeclareArguments::new(&marker, "fanout");
        exchange.durable(true).internal(true).arguments(table);
        match link.declare_exchange(exchange).await {
            Err(error) if error.kind() == ErrorKind::Refused(406) => {
                return Err(foreign_name(setup, name));
            }
            declared => declared.map_err(marker_fault)?,
        }
    }
    link.close().await;
    Ok(())
}

async fn read(setup: &Setup) -> Result<Option<Record>, Fault> {
    let Setup { registry, mongo, .. } = setup;
    let found =
        registry.call(mongo, "read the installation", &registry.state_collection, async |state| {
            state.find_one(doc! { "_id": KEY }).await
        });
    let Some(document) = found.await? else { return Ok(None) };
    match bson::deserialize_from_document::<Record>(document) {
        Ok(record) if record.format == FORMAT && record.id.len() == 32 => Ok(Some(record)),
        _ => Err(Fault::fatal(format!(
            "{} is damaged, or has a format that this release cannot read",
            place(setup)
        ))
        .with_fix("run the release of queryd that wrote it, or delete that document")),
    }
}

/// Writes only over the record that was `seen`.
async fn write(setup: &Setup, seen: Option<&Record>, record: &Record) -> Result<(), Fault> {
    let Setup { registry, mongo, .. } = setup;
    let filter = doc! { "_id": KEY, "id": seen.map(|seen| &seen.id) };
    let written =
        registry.call(mongo, "store the installation", &registry.state_collection, async |state| {
            state.clone_with_type::<Record>().replace_one(filter, record).upsert(true).await
        });
    match written.await {
        Err(error) if error.code() == Some(DUPLICATE_KEY) => Err(changed()),
        written => Ok(written.map(drop)?),
    }
}

fn place(Setup { registry, .. }: &Setup) -> String {
    format!("the document {KEY:?} in {}.{}", registry.database, registry.state_collection)
}

pub(super) fn marker_fault(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Refused(403) => Fault::from(error).with_fix(
            "let queryd's user configure, write and read every name that begins with one of its \
             [topology] names",
        ),
        _ => error.into(),
    }
}

fn changed() -> Fault {
    Fault::transient("another instance is setting the registry up; trying again")
}

fn foreign_registry(setup: &Setup, whose: &str) -> Fault {
    let database = &setup.registry.database;
    Fault::fatal(format!("the registry in {database} belongs to another installation: {whose}"))
        .with_fix(format!(
            "give this queryd a registry.database of its own; or, to move the registry here, stop \
             the other installation and delete {}",
            place(setup)
        ))
}

fn foreign_name(setup: &Setup, name: &str) -> Fault {
    let markers = markers(&setup.topology);
    Fault::fatal(format!("{name:?} is in use by a queryd with another registry")).with_fix(format!(
        "give this queryd a virtual host or [topology] names of its own; or, if the other \
         installation is gone, delete the exchanges {markers:?}"
    ))
}
