//! A user's match on change events. MongoDB evaluates it; this finds only which fields it reads.

use std::collections::BTreeSet;
use std::str::FromStr;

use bson::{Bson, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::LinkError;

use super::{FieldList, Operation};

/// The JSON5 parser recurses with no limit of its own.
const MAX_JSON5_BRACKETS: usize = 100;
/// A bad value, a wrong type, an overflow and a failed conversion.
const EXPRESSION_ERRORS: [i32; 4] = [2, 14, 15, 241];
/// From here on, codes stand for places in the server's source, as most errors of operators do.
const FIRST_UNNAMED_ERROR: i32 = 15000;
const CLIENT_KILLED: i32 = 46841;
const DOCUMENT: &str = "fullDocument";
const EVENT_FIELDS: [&str; 14] = [
    "_id",
    "clusterTime",
    "collectionUUID",
    "commitTimestamp",
    "documentKey",
    DOCUMENT,
    "fullDocumentBeforeChange",
    "lsid",
    "ns",
    "operationType",
    "to",
    "txnNumber",
    "updateDescription",
    "wallTime",
];

/// A MongoDB match on change events, as for `watch()`.
///
/// It is parsed from JSON5 with Extended JSON values, alone or within `$match` stages.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The conditions that do not read the document.
    on_event: Vec<Document>,
    on_document: Vec<Document>,
    /// The paths that it reads, from the event. An empty one is the whole event.
    paths: BTreeSet<String>,
    /// Only an expression can fail on a document.
    has_expression: bool,
}

impl Filter {
    /// It refuses a condition on a field that no change event has, which would match nothing.
    pub fn new(conditions: Document) -> Result<Self, Fault> {
        let mut filter = Self::default();
        filter.add(conditions)?;
        Ok(filter)
    }

    pub(crate) fn reads_document(&self) -> bool {
        !self.on_document.is_empty()
    }

    /// Whether it reads this top-level field of an event.
    pub(crate) fn reads(&self, field: &[u8]) -> bool {
        self.paths.iter().any(|path| path.is_empty() || root(path).as_bytes() == field)
    }

    /// The top-level fields of the document that it reads, unless it may read any.
    pub(crate) fn document_fields(&self) -> Option<FieldList> {
        let paths = self.paths.iter().filter(|path| is_of_document(path));
        let names = paths.map(|path| Some(root(path.split_once('.')?.1).to_owned()));
        names.collect::<Option<_>>().map(FieldList::of_paths)
    }

    /// The paths that it reads within the document.
    pub(crate) fn document_paths(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().filter_map(|path| path.strip_prefix(DOCUMENT)?.strip_prefix('.'))
    }

    pub(crate) fn whole(&self) -> Document {
        all(self.on_event.iter().chain(&self.on_document).cloned())
    }

    pub(crate) fn on_document(&self) -> Document {
        all(self.on_document.iter().cloned())
    }

    /// The match of a change stream. It passes every write that could take a document out of the
    /// filter's set.
    pub(crate) fn for_stream(&self) -> Document {
        let could_leave = ["update", "replace", "delete"];
        let on_insert = guarded(self.on_document(), &["insert"]);
        let either = doc! { "$or": [{ "operationType": { "$in": &could_leave[..] } }, on_insert] };
        let writes = Operation::ALL.map(Operation::name);
        let on_event = self.on_event.iter().map(|condition| guarded(condition.clone(), &writes));
        all(on_event.chain(self.reads_document().then_some(either)))
    }

    /// The halt for an error that an expression has raised on some document. It leaves MongoDB's
    /// text out, which can quote an excluded field.
    pub(crate) fn failure(&self, error: &LinkError) -> Option<Fault> {
        let code = error.code().filter(|code| self.has_expression && *code != CLIENT_KILLED)?;
        (EXPRESSION_ERRORS.contains(&code) || code >= FIRST_UNNAMED_ERROR).then(|| {
            Fault::fatal(format!(
                "the filter's $expr fails on a document, with MongoDB's error {code}"
            ))
            .with_fix("make the expression accept any value, for example by $convert with onError")
            .with_summary("its filter fails on a document")
        })
    }

    fn add(&mut self, conditions: Document) -> Result<(), Fault> {
        for (key, value) in conditions {
            if let Some(parts) = documents(&value).filter(|_| key == "$and" || key == "$match") {
                parts.into_iter().try_for_each(|part| self.add(part.clone()))?;
                continue;
            }
            let mut paths = Vec::new();
            self.find_paths(&key, &value, &mut paths)?;
            let reads_document = paths.iter().any(|path| is_of_document(path));
            let list = if reads_document { &mut self.on_document } else { &mut self.on_event };
            list.push(doc! { key: value });
            self.paths.extend(paths);
        }
        Ok(())
    }

    fn find_paths(
        &mut self,
        key: &str,
        value: &Bson,
        paths: &mut Vec<String>,
    ) -> Result<(), Fault> {
        match key {
            "$and" | "$or" | "$nor" => {
                for (key, value) in documents(value).into_iter().flatten().flatten() {
                    self.find_paths(key, value, paths)?;
                }
            }
            "$expr" => {
                self.has_expression = true;
                find_expression_paths(value, paths)?;
            }
            "$comment" => {}
            operator if operator.starts_with('$') => paths.push(String::new()),
            path => {
                refuse_likely_mistake(path, value)?;
                paths.push(event_path(path)?);
            }
        }
        Ok(())
    }
}

impl FromStr for Filter {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let refuse = |why: &dyn std::fmt::Display| {
            Fault::config(format!("it is not a match in JSON: {why}")).with_fix(
                "write it as in '{ \"fullDocument.status\": \"paid\" }', with straight quotes; \
                 write an ObjectId as {$oid: \"…\"}, a date as {$date: \"2026-01-31T00:00:00Z\"} \
                 and a regular expression as {$regex: \"…\"}",
            )
        };
        let json: serde_json::Value = if text.matches(['{', '[']).count() <= MAX_JSON5_BRACKETS {
            json5::from_str(text).map_err(|why| refuse(&why))?
        } else {
            serde_json::from_str(text).map_err(|why| {
                refuse(&format_args!(
                    "{why}; with over {MAX_JSON5_BRACKETS} objects and lists it must be strict JSON"
                ))
            })?
        };
        let value = Bson::try_from(json).map_err(|why| refuse(&why))?;
        let stages = documents(&value).ok_or_else(|| refuse(&"it must be an object"))?;
        let mut filter = Self::default();
        stages.into_iter().try_for_each(|stage| filter.add(stage.clone()))?;
        Ok(filter)
    }
}

fn all(conditions: impl Iterator<Item = Document>) -> Document {
    let conditions = Vec::from_iter(conditions);
    if conditions.is_empty() {
        Document::new()
    } else {
        doc! { "$and": conditions }
    }
}

/// Keeps each expression to the events of these types. MongoDB would otherwise also evaluate it on
/// the oplog's entries of other collections, where it can fail. It cannot do so with an event's `_id`.
fn guarded(conditions: Document, operations: &[&str]) -> Document {
    let guard = |(key, value): (String, Bson)| match (&*key, documents(&value)) {
        ("$and" | "$or" | "$nor", Some(parts)) => {
            let parts = parts.into_iter().map(|part| guarded(part.clone(), operations));
            let parts = Bson::from_iter(parts);
            (key, parts)
        }
        ("$expr", _) => {
            let applies = doc! { "$and": ["$_id", { "$in": ["$operationType", operations] }] };
            (key, doc! { "$cond": [applies, value, false] }.into())
        }
        _ => (key, value),
    };
    conditions.into_iter().map(guard).collect()
}

/// A document, or those of a list that has nothing else.
fn documents(value: &Bson) -> Option<Vec<&Document>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().map(Bson::as_document).collect()
}

fn root(path: &str) -> &str {
    path.split_once('.').map_or(path, |(root, _)| root)
}

fn is_of_document(path: &str) -> bool {
    path.is_empty() || root(path) == DOCUMENT
}

fn event_path(path: &str) -> Result<String, Fault> {
    if EVENT_FIELDS.contains(&root(path)) {
        return Ok(path.to_owned());
    }
    let inner = path.strip_prefix("document.").unwrap_or(path);
    Err(Fault::config(format!("a change event has no field {:?}", root(path))).with_fix(format!(
        "write \"fullDocument.{inner}\" for a field of the document, or use one of {}",
        EVENT_FIELDS.join(", ")
    )))
}

/// MongoDB accepts these conditions, and no event meets them.
fn refuse_likely_mistake(path: &str, value: &Bson) -> Result<(), Fault> {
    let is_field = |name: &&String| !name.starts_with('$');
    let fields = value.as_document().filter(|it| path == DOCUMENT && !it.contains_key("_id"));
    if let Some(name) = fields.and_then(|fields| fields.keys().find(is_field)) {
        return Err(Fault::config("it compares the whole of fullDocument, so it matches nothing")
            .with_fix(format!("write \"fullDocument.{name}\" to compare one field")));
    }
    if path == "operationType" && value.to_string().contains("\"read\"") {
        return Err(Fault::config("no event has the operationType \"read\"")
            .with_fix("write \"insert\", as which a snapshot's documents are matched"));
    }
    Ok(())
}

fn find_expression_paths(value: &Bson, paths: &mut Vec<String>) -> Result<(), Fault> {
    let mut find = |value| find_expression_paths(value, paths);
    match value {
        Bson::Array(items) => return items.iter().try_for_each(find),
        Bson::Document(fields) => {
            let mut operands = fields.iter().filter(|(name, _)| *name != "$literal");
            return operands.try_for_each(|(_, operand)| find(operand));
        }
        Bson::String(text) => match text.strip_prefix('$') {
            Some(path) if matches!(root(path), "$ROOT" | "$CURRENT") => paths.push(String::new()),
            Some(variable) if variable.starts_with('$') => {}
            Some(path) => paths.push(event_path(path)?),
            // `$getField` names a field without a `$`.
            None => paths.extend(EVENT_FIELDS.contains(&&**text).then(|| text.clone())),
        },
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Filter {
        text.parse().unwrap()
    }

    #[test]
    fn a_match_is_the_same_as_json_as_in_mongosh_and_as_a_pipeline() {
        let expected = doc! { "$and": [{ "operationType": "insert" }, { "fullDocument.n": 1 }] };
        for text in [
            r#"{"operationType": "insert", "fullDocument.n": 1}"#,
            "{ operationType: 'insert', 'fullDocument.n': 1, }",
            "{ $match: { $and: [{ 'fullDocument.n': 1 }, { operationType: 'insert' }] } }",
            "[{ $match: { operationType: 'insert' } }, { $match: { 'fullDocument.n': 1 } }]",
        ] {
            assert_eq!(parse(text).whole(), expected, "{text}");
        }
    }

    #[test]
    fn every_way_to_read_the_document_is_noticed() {
        let fields = |text| parse(text).document_fields().map(|list| list.projection(true));
        let named =
            ["{ $nor: [{ 'fullDocument.a.b': 1 }] }", "{ $expr: { $not: ['$fullDocument.a'] } }"];
        assert_eq!(named.map(fields), [Some(doc! { "a": true }), Some(doc! { "a": true })]);
        for text in [
            "{ fullDocument: { $ne: null } }",
            "{ $expr: '$$ROOT.fullDocument.a' }",
            "{ $expr: { $getField: 'fullDocument' } }",
            "{ $jsonSchema: {} }",
        ] {
            assert!(parse(text).reads_document() && fields(text).is_none(), "{text}");
        }
        assert!(!parse("{ 'fullDocumentBeforeChange.a': 1, 'ns.coll': 'a' }").reads_document());
    }

    #[test]
    fn what_would_match_nothing_or_exhaust_the_stack_is_refused() {
        let nested = |depth| format!("{}1{}", "{$expr:".repeat(depth), "}".repeat(depth));
        parse(&nested(MAX_JSON5_BRACKETS));
        let deep = nested(999);
        for text in [
            "{ status: 'paid' }",
            "{ $expr: { $gt: ['$n', 1] } }",
            "{ fullDocument: { n: 1 } }",
            "{ operationType: { $in: ['read'] } }",
            "{ $or: [{ n: 1 }] }",
            "5",
            "{",
            &"[".repeat(99_999),
            &deep,
        ] {
            assert!(text.parse::<Filter>().is_err(), "{text:.40}");
        }
    }
}
