//! `snapshot`.

use dispatcher::Fault;
use dispatcher_daemon::report;
use serde_json::json;
use tracing::Level;

use crate::cli::{Flags, Format};
use crate::config;

pub(crate) async fn snapshot(mut flags: Flags, format: Format) -> Result<(), Fault> {
    // The flag sets the feed's own collection only where nothing else does, as with no config file.
    let chosen = flags.collection.take();
    let feeds = config::feeds(&config::read(&flags, Level::WARN)?, &flags).or_else(|_| {
        flags.collection.clone_from(&chosen);
        config::feeds(&config::layers(&flags)?.finish(), &flags)
    })?;
    let feeds = feeds.discover().await?;
    let (feed, collection) =
        (feeds.only()?, chosen.as_deref().map(str::trim).filter(|it| *it != "*"));
    let owner = feed.request_snapshot(collection).await?.owner;
    report::print(&if format.json {
        report::json(json!({ "feed": feed.name(), "collection": collection, "owner": owner }))
    } else {
        let what = collection.map_or("all that it watches".to_owned(), |name| format!("{name:?}"));
        let when = if owner.is_some() { "within a few seconds" } else { "as soon as it runs" };
        format!(
            "The feed {:?} begins a snapshot of {what} {when}. `dispatcherd status` shows its progress.\n",
            feed.name()
        )
    })
}
