//! Moves a checkpoint between its feed's own database and the central state.
//!
//! A move marks the source, copies the quarantine, and then writes the target. Each of the two writes
//! raises the epoch, so the document with the higher epoch is the newer one, and a move that was
//! interrupted can be repeated.

use bson::{Bson, doc};
use dispatcher_core::Fault;

use crate::checkpoint::{FORMAT, Stored};
use crate::location::Location;
use crate::quarantine_records;

/// The checkpoint in the feed's own database, if the `central` one has yet to take it over.
pub(crate) async fn predecessor<'a>(
    (location, central): (&Location, Option<&Stored>),
    home: Option<&'a Location>,
) -> Result<Option<(&'a Location, Stored)>, Fault> {
    let home = home.filter(|_| !central.is_some_and(Stored::is_in_use));
    let Some(home) = home else { return Ok(None) };
    let own = home.read().await?;
    let epoch = |stored: Option<&Stored>| stored.map_or(0, Stored::epoch);
    if epoch(own.as_ref()) < epoch(central) {
        return Err(Fault::fatal(format!("{} has not arrived in {}", location, home.namespace()))
            .with_fix("run `dispatcherd checkpoint move-back` again")
            .with_summary("its checkpoint cannot be used"));
    }
    match own.as_ref().and_then(Stored::moved_to) {
        Some(place) if place != location.namespace() => {
            Err(Fault::fatal(format!("{home} has moved to {place}"))
                .with_fix(
                    "set state.database to that database; to change it, first run \
                         `dispatcherd checkpoint move-back` with the old value",
                )
                .with_summary("its checkpoint cannot be used"))
        }
        _ => Ok(own.map(|own| (home, own))),
    }
}

/// Says whether both documents were still as they had been read. The source's lease must have ended.
pub(crate) async fn transfer(
    (from, source): (&Location, &Stored),
    (to, target): (&Location, Option<&Stored>),
) -> Result<bool, Fault> {
    let epoch = source.epoch().max(target.map_or(0, Stored::epoch)).saturating_add(1);
    let mark = doc! { "$set": {
        "dispatcherd.format": FORMAT,
        "dispatcherd.epoch": epoch,
        "dispatcherd.lease": Bson::Null,
        "dispatcherd.paused": { "$cond": ["$dispatcherd.paused", true, "$$REMOVE"] },
        "dispatcherd.movedTo": { "$literal": to.namespace() },
    } };
    let is_marked = source.moved_to().is_some() && source.epoch().saturating_add(1) == epoch;
    if !is_marked
        && !from.compare_and_swap("mark the checkpoint as moved", Some(source), vec![mark]).await?
    {
        return Ok(false);
    }
    quarantine_records::copy(from, to).await?;
    let mut document = source.document.clone();
    let mut own = document.get_document("dispatcherd").cloned().unwrap_or_default();
    own.extend(doc! { "format": FORMAT, "epoch": epoch.saturating_add(1), "lease": Bson::Null });
    own.remove("movedTo");
    // A pause or a resume that went to the target while it had no position is the newer command.
    if let Some(target) = target.filter(|target| !target.is_in_use())
        && let Some(&Bson::Boolean(is_paused)) = target.own("paused")
        && (!is_paused || target.moved_to().is_none())
    {
        own.insert("paused", is_paused);
    }
    document.extend(doc! { "_id": &to.key, "dispatcherd": own });
    let replace = vec![doc! { "$replaceWith": { "$literal": document } }];
    let is_done = to.compare_and_swap("copy the checkpoint", target, replace).await?;
    if is_done {
        tracing::info!("moved {from} to {}", to.namespace());
    }
    Ok(is_done)
}
