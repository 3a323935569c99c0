//! How many connections a number of feeds needs.

use dispatcher_core::Fault;
use dispatcher_mongo_link::MongoLink;

pub(crate) const MAX_POOL_SIZE: usize = 256;
const MAX_BROKER_CONNECTIONS: usize = 256;
/// For the central state, the monitoring of MongoDB's members and the HTTP routes.
const OTHER_FILES: usize = 128;

pub(crate) fn most_connections(feeds: usize) -> usize {
    wanted_pool(feeds) + feeds.min(MAX_BROKER_CONNECTIONS) + OTHER_FILES
}

/// A feed can keep one connection in a waiting `getMore`, and needs a second for its saves and its lease.
fn wanted_pool(feeds: usize) -> usize {
    (2 * feeds + 4).min(MAX_POOL_SIZE)
}

pub(crate) fn check_pool(link: &MongoLink, feeds: usize) -> Result<(), Fault> {
    let (waiting, wanted) = (MongoLink::waiting_connections(feeds), wanted_pool(feeds));
    match link.pool_limit() {
        Some(limit) if limit as usize <= waiting => {
            return Err(Fault::config(format!(
                "maxPoolSize={limit} in the MongoDB URI leaves no connection for checkpoints, \
                 since the feeds can keep {waiting} waiting for commits"
            ))
            .with_fix(format!("remove maxPoolSize, or raise it to {wanted}")));
        }
        Some(limit) if (limit as usize) < wanted.min(2 * feeds) => {
            tracing::warn!(
                "maxPoolSize={limit} can make feeds wait for each other; raise it to {wanted} in \
                 the MongoDB URI"
            );
        }
        _ => {}
    }
    Ok(())
}
