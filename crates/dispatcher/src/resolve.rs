//! Joins the configured feeds with those of the databases that exist.

use std::collections::{BTreeSet, HashMap};

use dispatcher_core::{Fault, Start};

use crate::adapters::CentralState;
use crate::conflicts;
use crate::discovery::feed_name;
use crate::feed::Feed;
use crate::feeds::Feeds;

/// Making a feed takes long enough that a thousand would delay the feeds that run.
const FEEDS_BETWEEN_YIELDS: usize = 4;

#[derive(Default)]
pub(crate) struct Resolved {
    /// The selected feeds, sorted by name.
    pub(crate) feeds: Vec<Feed>,
    /// The selected feeds that could not be made, by name.
    pub(crate) refused: Vec<(String, Fault)>,
}

impl Feeds {
    /// Adds the feeds that the tables `[discover.NAME]` find now, for the operations to work on. It
    /// writes nothing. [`start`](Self::start) does not need it.
    pub async fn discover(mut self) -> Result<Self, Fault> {
        #[cfg(feature = "store-mongo")]
        if let Some(state) = self.context.state.as_ref().filter(|_| self.has_discovery()) {
            let listed = BTreeSet::from_iter(self.mongo.databases().await?);
            let mut existing = Vec::new();
            for discovery in &self.discoveries {
                existing.push(state.existing(&discovery.name).await?.unwrap_or(listed.clone()));
            }
            let checkpoints = state.checkpoints().await?.into_keys().collect();
            let Resolved { feeds, refused } =
                self.resolve(&listed, &checkpoints, &existing, &[]).await;
            self.selection.require_matches(&feeds)?;
            (self.feeds, self.refused) = (feeds, refused);
        }
        Ok(self)
    }

    /// Makes the feeds of the `listed` databases. The feed of a dropped database is kept while its id
    /// is among the `checkpoints`, so that it can deliver what was written before the drop.
    ///
    /// `existing` has, for each discovery, the databases that are not new. A feed that is among the
    /// `earlier` ones of this config is not made again.
    #[cfg(feature = "store-mongo")]
    pub(crate) async fn resolve(
        &self,
        listed: &BTreeSet<String>,
        checkpoints: &BTreeSet<String>,
        existing: &[BTreeSet<String>],
        earlier: &[Feed],
    ) -> Resolved {
        let mut databases = listed.clone();
        databases.extend(checkpoints.iter().map(|id| CentralState::database_of(id).to_owned()));
        let earlier: HashMap<&str, &Feed> = earlier.iter().map(|it| (&*it.name, it)).collect();
        let (mut by_database, mut refused) = (HashMap::<String, Vec<Feed>>::new(), Vec::new());
        for feed in self.configured.iter() {
            by_database.entry(feed.keys.database.clone()).or_default().push(feed.clone());
        }
        for (discovery, existing) in self.discoveries.iter().zip(existing) {
            let matching = databases.iter().filter(|name| discovery.matches(name, &self.context));
            for (count, database) in matching.enumerate() {
                let (name, is_new) =
                    (feed_name(&discovery.name, database), !existing.contains(database));
                let has_right_start =
                    |feed: &Feed| !is_new || feed.settings.start == Start::Beginning;
                let known =
                    earlier.get(&*name).filter(|it| it.is_discovered && has_right_start(it));
                let feed = match known {
                    Some(known) => Ok((*known).clone()),
                    None => discovery.feed(database, is_new, &self.context),
                };
                let others = by_database.entry(database.clone()).or_default();
                if let Err(fault) = feed.and_then(|feed| add(others, feed))
                    && self.selection.includes_discovered(&name, database)
                {
                    refused.push((name, fault));
                }
                if known.is_none() && count % FEEDS_BETWEEN_YIELDS == 0 {
                    tokio::task::yield_now().await;
                }
            }
        }
        let all = by_database.into_values().flatten();
        let mut feeds = Vec::from_iter(all.filter(|feed| self.selection.includes(feed)));
        feeds.retain(|feed| !feed.is_dropped(listed) || checkpoints.contains(&feed.id()));
        feeds.sort_by(|a, b| a.name.cmp(&b.name));
        Resolved { feeds, refused }
    }
}

impl Feed {
    /// Whether it was discovered in a database that is no longer among the `listed` ones.
    pub(crate) fn is_dropped(&self, listed: &BTreeSet<String>) -> bool {
        self.is_discovered && !listed.contains(&self.keys.database)
    }
}

/// Adds a discovered feed to those of its database, unless a configured feed replaces it.
fn add(others: &mut Vec<Feed>, feed: Feed) -> Result<(), Fault> {
    let replaces = |other: &Feed| {
        !other.is_discovered
            && (other.id(), &other.keys.collection) == (feed.id(), &feed.keys.collection)
    };
    if others.iter().any(replaces) {
        return Ok(());
    }
    others.push(feed);
    conflicts::refuse_between(others).inspect_err(|_| drop(others.pop()))
}
