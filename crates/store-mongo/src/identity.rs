//! Which feed a checkpoint belongs to. Using it for any other would skip commits.

use bson::Document;
use serde::Deserialize;

/// The Node tool's label for a source that has none.
const DEFAULT_FEED_ID: &str = "default-source";

/// The field `dispatcherd.feed`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct Feed {
    pub(crate) collection: String,
    pub(crate) exchange: String,
}

/// The settings that only the Node tool's identity depends on.
#[derive(Clone, Debug)]
pub(crate) struct NodeSettings {
    pub(crate) feed_id: Option<String>,
    pub(crate) watch_mode: &'static str,
    pub(crate) tenant: Option<String>,
    pub(crate) adopt_legacy_checkpoint: Option<bool>,
}

/// The field `feed`, which the Node tool compares with its own settings as text.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct NodeIdentity {
    feed_id: String,
    database: String,
    collection: String,
    watch_mode: String,
    exchange: String,
    tenant: Option<String>,
}

/// How a checkpoint's feed differs from the one that opens it.
#[derive(Debug)]
pub(crate) struct Mismatch {
    /// The end of a sentence that begins with the checkpoint.
    pub(crate) cause: String,
    /// What would make the checkpoint fit, if a setting may simply have been left out.
    pub(crate) fix: Option<String>,
    /// Whether it is the position in another source, and not only for another destination.
    pub(crate) is_other_source: bool,
}

impl Feed {
    pub(crate) fn mismatch(&self, stored: &Self) -> Option<Mismatch> {
        let Self { collection, exchange } = stored;
        (self != stored).then(|| Mismatch {
            cause: format!(
                "belongs to the feed from collection {collection:?} to exchange or stream {exchange:?}"
            ),
            fix: None,
            is_other_source: *collection != self.collection,
        })
    }
}

impl NodeIdentity {
    /// `None` if the document has no identity, and an error if that has an unknown form.
    pub(crate) fn read(document: &Document) -> Option<Result<Self, &'static str>> {
        let stored = document.get("feed").filter(|value| value.as_null().is_none())?;
        let list = stored.as_str().and_then(|text| serde_json::from_str(text).ok());
        Some(list.ok_or("its field feed is not the Node tool's list of six values"))
    }

    /// The identity to save. The Node tool may have run with a label that this feed was not given,
    /// or with an empty tenant, so those are kept from the `stored` identity.
    pub(crate) fn text(
        database: &str,
        feed: &Feed,
        settings: &NodeSettings,
        stored: Option<&Self>,
    ) -> String {
        let feed_id = settings.feed_id.as_deref().or(stored.map(|stored| &*stored.feed_id));
        let empty_tenant =
            stored.and_then(|stored| stored.tenant.as_deref()).filter(|t| t.is_empty());
        let items = [
            Some(feed_id.unwrap_or(DEFAULT_FEED_ID)),
            Some(database),
            Some(&feed.collection),
            Some(settings.watch_mode),
            Some(&feed.exchange),
            settings.tenant.as_deref().or(empty_tenant),
        ];
        serde_json::json!(items).to_string()
    }

    /// The watch mode may differ, since a position is valid in both.
    pub(crate) fn mismatch(
        &self,
        database: &str,
        feed: &Feed,
        settings: Option<&NodeSettings>,
    ) -> Option<Mismatch> {
        let label = |id: &str| if id.is_empty() { DEFAULT_FEED_ID } else { id }.to_owned();
        let (stored_id, stored_tenant) =
            (label(&self.feed_id), self.tenant.clone().unwrap_or_default());
        let (feed_id, tenant) = match settings {
            Some(NodeSettings { feed_id, tenant, .. }) => {
                (label(feed_id.as_deref().unwrap_or_default()), tenant.clone().unwrap_or_default())
            }
            None => (stored_id.clone(), stored_tenant.clone()),
        };
        let items = [
            ("feed_id", &*stored_id, &*feed_id, true),
            ("database", &self.database, database, true),
            ("collection", &self.collection, &feed.collection, true),
            ("exchange", &self.exchange, &feed.exchange, false),
            ("tenant", &stored_tenant, &tenant, false),
        ];
        let differing: Vec<_> = items.iter().filter(|(_, stored, own, _)| stored != own).collect();
        let keys: Vec<_> =
            differing.iter().map(|(key, stored, ..)| format!("{key} = {stored:?}")).collect();
        let keys = keys.join(" and ");
        (!differing.is_empty()).then(|| Mismatch {
            cause: format!(
                "belongs to another feed of the Node tool, which ran in {} mode with {keys}",
                self.watch_mode
            ),
            fix: Some(format!("if this feed replaces that one, set {keys}")),
            is_other_source: differing.iter().any(|(.., is_source)| *is_source),
        })
    }
}
