//! The rules that span several feeds.

use std::collections::HashMap;

use dispatcher_config::Section;
use dispatcher_core::Fault;

use crate::feed::Feed;
use crate::keys::FeedKeys;

/// Fails if two of the feeds cannot both run.
pub(crate) fn refuse_between(feeds: &[Feed]) -> Result<(), Fault> {
    refuse_shared_checkpoints(feeds).and_then(|()| refuse_shared_deletion(feeds))
}

fn refuse_shared_checkpoints(feeds: &[Feed]) -> Result<(), Fault> {
    let mut owners = HashMap::new();
    for Feed { name, store, .. } in feeds {
        if let Some(other) = owners.insert(store.location(), name) {
            let key =
                if store.collection().is_some() { "checkpoint_key" } else { "checkpoint_file" };
            let checkpoint = store.location();
            return Err(Fault::config(format!(
                "the feeds {other:?} and {name:?} would share the checkpoint {checkpoint}"
            ))
            .with_fix(format!("set a different {key} for each of them")));
        }
    }
    Ok(())
}

/// A replay of the other feed would miss what the deleting feed has already delivered.
fn refuse_shared_deletion(feeds: &[Feed]) -> Result<(), Fault> {
    for feed in feeds.iter().filter(|feed| feed.deletes()) {
        let FeedKeys { database, collection, .. } = &feed.keys;
        let shares = |other: &&Feed| {
            (&other.keys.database, &other.keys.collection) == (database, collection)
                && other.name != feed.name
                && !other.publishes_changes()
        };
        if let Some(other) = feeds.iter().find(shares) {
            return Err(Fault::config(format!(
                "the feed {:?} would delete documents of {database}.{collection} that the feed {:?} \
                 may not have sent",
                feed.name, other.name
            ))
            .with_fix("set after_delivery = \"keep\", or use one feed and bind more queues to its exchange"));
        }
    }
    Ok(())
}

/// The Node tool ran one database a process. Its `TENANT`, left in the environment, would send
/// another database's commits to that tenant's queues.
pub(crate) fn refuse_leftover_tenant(
    feeds: &[Feed],
    sections: &[(&str, Section)],
) -> Result<(), Fault> {
    for (feed, (_, section)) in feeds.iter().zip(sections) {
        let shares = |other: &&Feed| {
            other.keys.tenant == feed.keys.tenant && other.keys.database != feed.keys.database
        };
        if section.origin("tenant") == Some("variable TENANT")
            && let Some(other) = feeds.iter().find(shares)
        {
            let cause = format!(
                "the feeds {:?} and {:?} read different databases, but would both send this \
                 tenant",
                feed.name, other.name
            );
            return Err(section
                .invalid("tenant", cause)
                .with_fix("unset TENANT, or set tenant for each feed"));
        }
    }
    Ok(())
}

/// Two feeds that each published the other's saves would wake each other for ever.
pub(crate) fn hide_checkpoints_from_change_feeds(feeds: &mut [Feed]) {
    let checkpoint =
        |feed: &Feed| Some((feed.keys.database.clone(), feed.store.collection()?.to_owned()));
    let checkpoints: Vec<_> = feeds.iter().filter_map(checkpoint).collect();
    for feed in feeds.iter_mut().filter(|feed| feed.publishes_changes()) {
        let own = checkpoints.iter().filter(|(database, _)| *database == feed.keys.database);
        feed.excluded.extend(own.map(|(_, collection)| collection.clone()));
    }
}
