//! A consumer that keeps a copy of a database from the messages alone.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::version;

/// Documents by the text of their ids.
pub(super) type Documents = BTreeMap<String, Value>;

#[derive(Default)]
pub(super) struct Replica {
    /// Whether an update is applied from its whole document, and not from its delta.
    uses_documents: bool,
    collections: BTreeMap<String, Collection>,
    /// Every state before this version is gone, in any collection.
    cleared_at: String,
    /// A state from before this version may lack changes, so no delta can be applied to it.
    resynced_at: String,
    /// How many reads were compared with the state that the earlier messages gave.
    pub(super) compared_reads: usize,
    /// What a feed may only do after a crash, or when it looks documents up.
    pub(super) irregularities: Vec<String>,
}

#[derive(Default)]
struct Collection {
    cleared_at: String,
    /// The version of each id, and its document unless that was deleted.
    entries: BTreeMap<String, (String, Option<Value>)>,
}

impl Replica {
    pub(super) fn from_deltas() -> Self {
        Self::default()
    }

    pub(super) fn from_documents() -> Self {
        Self { uses_documents: true, ..Self::default() }
    }

    pub(super) fn apply(&mut self, message: &Value) {
        let (name, at) = (message["collection"].as_str(), version(message));
        match message["op"].as_str().unwrap() {
            "resync" => raise(&mut self.resynced_at, at),
            "snapshotStart" => {}
            "snapshotEnd" => self.clear(name, message["since"].as_str().unwrap()),
            "drop" | "rename" | "dropDatabase" => self.clear(name, at),
            _ => self.change(name.unwrap(), message),
        }
    }

    pub(super) fn names(&self) -> BTreeSet<String> {
        self.collections.keys().cloned().collect()
    }

    pub(super) fn documents(&self, collection: &str) -> Documents {
        let entries = self.collections.get(collection).into_iter().flat_map(|it| &it.entries);
        entries.filter_map(|(id, (_, document))| Some((id.clone(), document.clone()?))).collect()
    }

    /// Removes what is older than `before`, from one collection or from all.
    fn clear(&mut self, name: Option<&str>, before: &str) {
        let cleared_at = match name {
            Some(name) => &mut self.collections.entry(name.to_owned()).or_default().cleared_at,
            None => &mut self.cleared_at,
        };
        raise(cleared_at, before);
        for (each, collection) in &mut self.collections {
            if name.is_none_or(|name| name == each) {
                collection.entries.retain(|_, (at, _)| at.as_str() >= before);
            }
        }
    }

    fn change(&mut self, name: &str, message: &Value) {
        let (op, at) = (message["op"].as_str().unwrap(), version(message));
        let collection = self.collections.entry(name.to_owned()).or_default();
        let id = message["id"].to_string();
        let (known_at, mut known) = collection.entries.get(&id).cloned().unwrap_or_default();
        let mut note = |what: &str| self.irregularities.push(format!("{what}: {message}"));

        if [&known_at, &collection.cleared_at, &self.cleared_at].iter().any(|it| at < it.as_str()) {
            return note("its version went down");
        }
        // A move to another shard can send the new key's insert before the old key's delete.
        if !matches!(op, "insert" | "read")
            && known.as_ref().is_some_and(|document| !has_key(document, &message["key"]))
        {
            return;
        }
        if op == "read"
            && let Some(known) = &known
        {
            self.compared_reads += 1;
            if *known != message["document"] {
                note(&format!("a read differs from {known}"));
            }
        }

        if op == "delete" || message["matches"] == false {
            known = None;
        } else if op == "update" && !self.uses_documents {
            // The document's read is still to come.
            let Some(document) = known.as_mut().filter(|_| known_at >= self.resynced_at) else {
                return;
            };
            if !apply_delta(document, message) {
                note(&format!("a delta does not fit {document}"));
            }
        } else if message["unavailable"]
            .as_array()
            .is_some_and(|it| it.contains(&json!("document")))
        {
            // The delete, drop or rename that took the document away is still to come.
            return;
        } else {
            assert!(message["document"].is_object(), "no document in {message}");
            known = Some(message["document"].clone());
        }
        collection.entries.insert(id, (at.to_owned(), known));
    }
}

pub(super) fn by_id(documents: Vec<Value>) -> Documents {
    documents.into_iter().map(|document| (document["_id"].to_string(), document)).collect()
}

fn raise(version: &mut String, to: &str) {
    if version.as_str() < to {
        to.clone_into(version);
    }
}

fn has_key(document: &Value, key: &Value) -> bool {
    key.as_object().unwrap().iter().all(|(field, value)| document[field] == *value)
}

/// Returns whether each path led somewhere.
fn apply_delta(document: &mut Value, message: &Value) -> bool {
    let steps = |path: &str| match message["disambiguatedPaths"][path].as_array() {
        Some(steps) => steps.clone(),
        None => {
            let step = |part: &str| part.parse::<u64>().map_or_else(|_| json!(part), Value::from);
            path.split('.').map(step).collect()
        }
    };
    let mut fits = true;
    for cut in message["truncated"].as_array().into_iter().flatten() {
        let array = find(document, &steps(cut["field"].as_str().unwrap()));
        let size = cut["newSize"].as_u64().unwrap() as usize;
        fits &= array.and_then(Value::as_array_mut).map(|array| array.truncate(size)).is_some();
    }
    for path in message["removed"].as_array().unwrap() {
        fits &= put(document, &steps(path.as_str().unwrap()), None).is_some();
    }
    for (path, value) in message["updated"].as_object().unwrap() {
        fits &= put(document, &steps(path), Some(value.clone())).is_some();
    }
    fits
}

fn find<'a>(document: &'a mut Value, steps: &[Value]) -> Option<&'a mut Value> {
    steps.iter().try_fold(document, |value, step| match step {
        Value::String(name) => value.get_mut(name),
        index => value.get_mut(index.as_u64()? as usize),
    })
}

/// Sets or removes the value at a path.
fn put(document: &mut Value, steps: &[Value], value: Option<Value>) -> Option<()> {
    let (last, parents) = steps.split_last()?;
    match (find(document, parents)?, last, value) {
        (Value::Object(fields), Value::String(name), Some(value)) => {
            fields.insert(name.clone(), value);
        }
        (Value::Object(fields), Value::String(name), None) => {
            fields.remove(name);
        }
        (Value::Array(items), Value::Number(index), Some(value)) => {
            let index = index.as_u64()? as usize;
            items.resize(items.len().max(index + 1), Value::Null);
            items[index] = value;
        }
        _ => return None,
    }
    Some(())
}
