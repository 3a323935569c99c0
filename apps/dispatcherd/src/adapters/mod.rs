//! The adapters that a feed's config chooses, among those that were compiled in.

mod publisher;
mod source;
mod store;

use dispatcher_core::HeaderValue;
use dispatcher_daemon::Error;
use dispatcher_runtime::encode::{Changes, Commits, Encoder, Events};
pub(crate) use publisher::{AnyPublisher, Presence, Target};
pub(crate) use source::AnySource;
pub(crate) use store::{AnyStore, Saved};

use crate::config::{Content, Feed};

/// `mark` names a header that is `true` on every message.
pub(crate) fn encoder(feed: &Feed, mark: Option<&'static str>) -> Box<dyn Encoder> {
    let (tenant, key) = (feed.tenant.clone(), feed.routing_key.clone());
    if feed.publishes_changes() {
        let mut changes = tenant.into_iter().fold(Changes::new(), Changes::tenant);
        changes =
            feed.settings.max_message_size.into_iter().fold(changes, Changes::max_message_size);
        return Box::new(key.into_iter().fold(changes, Changes::routing_key));
    }
    let mut commits = Commits::new(&feed.database, &feed.collection).json(feed.json);
    commits = tenant.into_iter().fold(commits, Commits::tenant);
    commits = key.into_iter().fold(commits, Commits::routing_key);
    if let Some(name) = mark {
        commits = commits.header(name, HeaderValue::Bool(true));
    }
    let Content::Events { envelope, message_type } = &feed.content else {
        return Box::new(commits);
    };
    let events = Events::new(commits, *envelope);
    Box::new(message_type.iter().cloned().fold(events, Events::message_type))
}

/// Reading the config refuses such a feed first, and names the key.
fn left_out(feed: &Feed) -> Error {
    Error::usage(format!("the feed {:?} needs an adapter that this build lacks", feed.name))
}
