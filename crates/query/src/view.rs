//! A client's copy of a query's result.

use std::collections::HashMap;

use bson::{Bson, Document};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Code, Failure, extended_json};

/// Follows the replies to one query.
#[derive(Clone, Debug, Default)]
pub struct View {
    documents: Vec<Document>,
    texts: Vec<Text>,
    count: Count,
    sequence: Option<i64>,
    is_current: bool,
    awaits_results: bool,
}

/// The result of a query in the mode [`Count`](crate::Mode::Count).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Count {
    /// The number of documents that match.
    pub total: u64,
    /// With `group_by`, each value of the field and its number of documents, in the order of values.
    pub groups: Vec<(Bson, u64)>,
}

/// What a reply meant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// [`View::documents`] or [`View::count`] has a new result, or the first since an error or a gap.
    Changed,
    /// The result is as before, or the reply is stale or of an unknown kind.
    Unchanged,
    /// A reply was missed. Register the query again.
    Gap,
    /// The query was refused, or it failed.
    Failed(Failure),
    /// The query's time ran out.
    Expired,
    /// A client removed the query.
    Removed,
}

/// A document as it was sent. Unlike a [`Document`], it equals itself when it holds a NaN.
#[derive(Clone, Debug, PartialEq)]
struct Text {
    id: String,
    whole: String,
}

type Item = (Text, Document);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply<'a> {
    kind: String,
    sequence: i64,
    reason: String,
    #[serde(borrow)]
    documents: Vec<&'a RawValue>,
    added: Vec<&'a RawValue>,
    changed: Vec<&'a RawValue>,
    removed: Vec<&'a RawValue>,
    order: Option<Vec<&'a RawValue>>,
    count: u64,
    groups: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct Group<'a> {
    #[serde(borrow)]
    value: &'a RawValue,
    count: u64,
}

impl View {
    /// The result as of the last reply that changed it.
    pub fn documents(&self) -> &[Document] {
        &self.documents
    }

    /// The count as of the last reply that changed it.
    pub fn count(&self) -> &Count {
        &self.count
    }

    /// Takes in the body of a reply.
    pub fn apply(&mut self, reply: &[u8]) -> Step {
        let step = self.read(reply).unwrap_or_else(|error| {
            Step::Failed(Failure::new(Code::Unknown, format!("cannot read a reply: {error}")))
        });
        match &step {
            Step::Changed => self.is_current = true,
            Step::Unchanged => {}
            Step::Failed(failure) if failure.is_refusal() => {}
            _ => self.is_current = false,
        }
        step
    }

    /// Notes that the query was registered again. The next results are then taken whatever their
    /// sequence, which begins anew if the service's registry was deleted.
    pub fn registered(&mut self) {
        self.awaits_results = true;
    }

    fn read(&mut self, body: &[u8]) -> serde_json::Result<Step> {
        let reply: Reply = serde_json::from_slice(body)?;
        if matches!(&*reply.kind, "results" | "count") && std::mem::take(&mut self.awaits_results) {
            self.sequence = None;
        }
        let items = match reply.kind.as_str() {
            "results" | "diff" | "count" if Some(reply.sequence) <= self.sequence => {
                return Ok(Step::Unchanged);
            }
            "results" => reply.documents.iter().map(|json| item(json)).collect::<Result<_, _>>()?,
            "count" => return self.set_count(&reply),
            "diff" if self.is_current && self.sequence == Some(reply.sequence - 1) => {
                let Some(items) = self.patch(&reply)? else { return Ok(Step::Gap) };
                items
            }
            "diff" => return Ok(Step::Gap),
            "error" => return serde_json::from_slice(body).map(Step::Failed),
            "removed" if reply.reason == "expired" => return Ok(Step::Expired),
            "removed" => return Ok(Step::Removed),
            _ => return Ok(Step::Unchanged),
        };
        let (texts, documents): (Vec<_>, _) = items.into_iter().unzip();
        let is_same = self.is_current && texts == self.texts;
        (self.texts, self.documents, self.sequence) = (texts, documents, Some(reply.sequence));
        Ok(if is_same { Step::Unchanged } else { Step::Changed })
    }

    fn set_count(&mut self, reply: &Reply) -> serde_json::Result<Step> {
        let group = |json: &&RawValue| {
            let Group { value, count } = serde_json::from_str(json.get())?;
            Ok((extended_json::value(value)?, count))
        };
        let groups = reply.groups.iter().map(group).collect::<serde_json::Result<_>>()?;
        let text = |json: &&RawValue| Text { id: String::new(), whole: json.get().into() };
        let texts = Vec::from_iter(reply.groups.iter().map(text));
        let is_same = self.is_current && reply.count == self.count.total && texts == self.texts;
        self.count = Count { total: reply.count, groups };
        (self.texts, self.sequence) = (texts, Some(reply.sequence));
        Ok(if is_same { Step::Unchanged } else { Step::Changed })
    }

    /// `None` if the diff does not fit this view.
    fn patch(&self, diff: &Reply) -> serde_json::Result<Option<Vec<Item>>> {
        let old = self.texts.iter().cloned().zip(self.documents.iter().cloned());
        let mut order: Vec<String> = self.texts.iter().map(|text| text.id.clone()).collect();
        let mut by_id: HashMap<String, Item> = order.iter().cloned().zip(old).collect();
        for id in &diff.removed {
            by_id.remove(id.get());
        }
        order.retain(|id| by_id.contains_key(id));
        for json in diff.added.iter().chain(&diff.changed) {
            let item = item(json)?;
            let id = item.0.id.clone();
            if by_id.insert(id.clone(), item).is_none() {
                order.push(id);
            }
        }
        if let Some(given) = &diff.order {
            order = given.iter().map(|id| id.get().into()).collect();
        }
        let items: Option<_> = order.iter().map(|id| by_id.remove(id)).collect();
        Ok(items.filter(|_| by_id.is_empty()))
    }
}

fn item(json: &RawValue) -> serde_json::Result<Item> {
    let fields: extended_json::Object = serde_json::from_str(json.get())?;
    let id = fields.get("_id").map_or("", |id| id.get());
    Ok((Text { id: id.into(), whole: json.get().into() }, extended_json::document(fields)?))
}
