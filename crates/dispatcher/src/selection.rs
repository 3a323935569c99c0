//! The feeds that `--feed` chooses.

use dispatcher_core::Fault;

use crate::discovery::Wildcard;
use crate::feed::Feed;

/// The most names that a message lists.
const MAX_LISTED: usize = 20;

/// Names, patterns with `*`, and databases of discovered feeds. An empty one has every feed.
#[derive(Clone, Debug)]
pub(crate) struct Selection(Vec<(String, Wildcard)>);

impl Selection {
    pub(crate) fn new(chosen: &[String]) -> Self {
        Self(chosen.iter().map(|name| (name.clone(), Wildcard::new(name))).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn includes(&self, feed: &Feed) -> bool {
        self.is_empty() || self.0.iter().any(|(_, pattern)| matches(pattern, feed))
    }

    pub(crate) fn includes_discovered(&self, name: &str, database: &str) -> bool {
        self.is_empty() || self.0.iter().any(|(_, it)| it.matches(name) || it.matches(database))
    }

    /// Fails if a choice matches none of the `feeds`.
    pub(crate) fn require_matches(&self, feeds: &[Feed]) -> Result<(), Fault> {
        let unused = self.0.iter().find(|(_, it)| !feeds.iter().any(|feed| matches(it, feed)));
        let Some((name, _)) = unused else { return Ok(()) };
        let fix = match feeds {
            [] => "run `dispatcherd status` without --feed to list the feeds".to_owned(),
            feeds => format!("choose from {}", names(feeds)),
        };
        Err(Fault::config(format!("the config has no feed {name:?} (flag --feed)")).with_fix(fix))
    }
}

pub(crate) fn names(feeds: &[Feed]) -> String {
    let listed = Vec::from_iter(feeds.iter().take(MAX_LISTED).map(Feed::name)).join(", ");
    match feeds.len().saturating_sub(MAX_LISTED) {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

fn matches(pattern: &Wildcard, feed: &Feed) -> bool {
    pattern.matches(&feed.name) || feed.is_discovered && pattern.matches(&feed.keys.database)
}
