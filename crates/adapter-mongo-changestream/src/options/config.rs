//! The keys of a feed of changes.

use std::num::NonZeroU32;

use dispatcher_config::{Keys, Layers, Section};
use dispatcher_core::Fault;
use serde::Deserialize;

use super::{ChangeOptions, FieldList, FullDocument, OnHistoryLost, Operation, Patterns};

#[derive(Deserialize)]
struct ChangeKeys {
    collections: Option<Vec<String>>,
    exclude_collections: Option<Vec<String>>,
    operations: Option<Vec<String>>,
    filter: Option<String>,
    include_fields: Option<Vec<String>>,
    exclude_fields: Option<Vec<String>>,
    full_document: Option<FullDocument>,
    before: Option<bool>,
    on_history_lost: Option<OnHistoryLost>,
    snapshot_rate: Option<NonZeroU32>,
}

impl Keys for ChangeKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "collections",
            "The collections whose changes are sent, in place of collection. * and ? are wildcards.",
        ),
        (
            "exclude_collections",
            "The collections that a feed of several collections leaves out. * and ? are wildcards.",
        ),
        ("operations", "The writes to send: any of insert, update, replace and delete."),
        (
            "filter",
            "A MongoDB match on the change event, such as '{ \"fullDocument.status\": \"paid\" }'.",
        ),
        ("include_fields", "The only fields that a change may hold, beside _id."),
        ("exclude_fields", "The fields that no change may hold, such as \"cards.number\"."),
        (
            "full_document",
            "Adds the whole document to an update. lookup reads its present state. post_image gives the state after the change, and needs changeStreamPreAndPostImages on the collection.",
        ),
        (
            "before",
            "Whether a change has the earlier document. It needs changeStreamPreAndPostImages on the collection.",
        ),
        (
            "on_history_lost",
            "What follows a resync or a rename: a snapshot of the documents, or with resync nothing. Unset, it is snapshot.",
        ),
        ("snapshot_rate", "The most documents that a snapshot reads in a second."),
    ];
}

impl ChangeOptions {
    /// Declares its keys in the table `feed`.
    pub fn declare(layers: Layers) -> Layers {
        layers.table::<ChangeKeys>("feed")
    }

    /// Reads a feed's keys.
    pub fn read(feed: &Section) -> Result<Self, Fault> {
        let keys: ChangeKeys = feed.read()?;
        let filter = keys.filter.map(|text| text.parse());
        let options = Self {
            collections: list(feed, "collections", keys.collections, Patterns::new)?,
            exclude_collections: list(
                feed,
                "exclude_collections",
                keys.exclude_collections,
                Patterns::new,
            )?,
            operations: list(feed, "operations", keys.operations, operations)?,
            filter: filter.transpose().map_err(|fault| invalid(feed, "filter", &fault))?,
            include_fields: list(feed, "include_fields", keys.include_fields, FieldList::new)?,
            exclude_fields: list(feed, "exclude_fields", keys.exclude_fields, FieldList::new)?,
            full_document: keys.full_document,
            before: keys.before.unwrap_or_default(),
            on_history_lost: keys.on_history_lost.unwrap_or_default(),
            snapshot_rate: keys.snapshot_rate,
        };
        if options.exclude_fields.as_ref().is_some_and(FieldList::has_id) {
            let cause = "a message needs _id to say which document it is about";
            return Err(feed.invalid("exclude_fields", cause).with_fix("take _id off the list"));
        }
        Ok(options)
    }
}

/// A variable can give a list only as one text, so commas separate items too.
fn list<T>(
    feed: &Section,
    key: &str,
    texts: Option<Vec<String>>,
    parse: impl FnOnce(Vec<String>) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    let Some(texts) = texts else { return Ok(None) };
    let items = texts.iter().flat_map(|text| text.split_terminator(','));
    let parsed = parse(items.map(|item| item.trim().to_owned()).collect());
    parsed.map(Some).map_err(|fault| invalid(feed, key, &fault))
}

fn operations(names: Vec<String>) -> Result<Vec<Operation>, Fault> {
    let find = |name: &String| {
        let found = Operation::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            Fault::config(format!("{name:?} is not a kind of write"))
                .with_fix("choose among insert, update, replace and delete")
        })
    };
    names.iter().map(find).collect()
}

fn invalid(feed: &Section, key: &str, fault: &Fault) -> Fault {
    fault.fix().into_iter().fold(feed.invalid(key, fault), Fault::with_fix)
}
