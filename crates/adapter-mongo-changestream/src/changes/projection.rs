//! Applies a list of fields to every part of a change event that can hold a field.
//!
//! MongoDB's own projection cannot look into an update's paths, and it shortens arrays, after which
//! a later update's indexes would be wrong.

use std::collections::{HashMap, HashSet};

use bson::{RawDocument, RawDocumentBuf};
use dispatcher_core::raw::{Fields, MAX_DEPTH, Value};

use crate::builder::{Builder, Element, elements};
use crate::options::{FieldList, Reach, Tree};

#[derive(Clone, Copy)]
pub(super) struct Projection<'a> {
    tree: &'a Tree,
    excludes: bool,
    applies_to_key: bool,
}

/// MongoDB's reading of the paths that have a dot or digits in a field's name.
type Disambiguated<'a> = HashMap<&'a [u8], Fields<'a>>;

impl<'a> Projection<'a> {
    pub(super) fn including(list: &'a FieldList) -> Self {
        Self { tree: &list.tree, excludes: false, applies_to_key: true }
    }

    pub(super) fn excluding(list: &'a FieldList) -> Self {
        Self { excludes: true, ..Self::including(list) }
    }

    pub(super) fn keeping_key(self) -> Self {
        Self { applies_to_key: false, ..self }
    }

    pub(super) fn apply(self, event: &RawDocument) -> RawDocumentBuf {
        Builder::sized_document(event.as_bytes().len(), |out| {
            for element in elements(Fields::of(event)) {
                match (element.name, element.value) {
                    (b"documentKey", _) if !self.applies_to_key => out.copy(element),
                    (
                        b"fullDocument" | b"fullDocumentBeforeChange" | b"documentKey",
                        Value::Document(fields),
                    ) => out.subdocument(element.name, |out| self.document(out, fields)),
                    (b"updateDescription", Value::Document(fields)) => {
                        out.subdocument(element.name, |out| self.update(out, fields));
                    }
                    _ => out.copy(element),
                }
            }
        })
    }

    fn document(self, out: &mut Builder, fields: Fields<'_>) {
        for element in elements(fields) {
            match element.name {
                b"_id" => out.copy(element),
                name => self.write(out, element, self.tree.reach(name, self.excludes), false, 0),
            }
        }
    }

    /// Whether anything of a field with this reach can be sent.
    fn keeps(self, reach: Reach<'_>) -> bool {
        !matches!((reach, self.excludes), (Reach::Whole, true) | (Reach::Nothing, false))
    }

    fn write(
        self,
        out: &mut Builder,
        it: Element<'_>,
        reach: Reach<'_>,
        is_item: bool,
        depth: usize,
    ) {
        match (reach, it.value) {
            _ if !self.keeps(reach) || depth > MAX_DEPTH => {}
            (Reach::Part(tree), Value::Document(fields)) => out.subdocument(it.name, |out| {
                for field in elements(fields) {
                    self.write(out, field, tree.reach(field.name, self.excludes), false, depth + 1);
                }
            }),
            (Reach::Part(_), Value::Array(items)) => out.array(it.name, |out| {
                elements(items).for_each(|item| self.write(out, item, reach, true, depth + 1));
            }),
            (Reach::Part(_), _) if !self.excludes && is_item => out.null(it.name),
            (Reach::Part(_), _) if !self.excludes => {}
            _ => out.copy(it),
        }
    }

    fn update(self, out: &mut Builder, description: Fields<'_>) {
        let [updated, removed, truncated, disambiguated] = description
            .pick(["updatedFields", "removedFields", "truncatedArrays", "disambiguatedPaths"])
            .map(|part| fields_of(part).into_iter().flat_map(elements).collect::<Vec<_>>());
        let known: Disambiguated<'_> = disambiguated
            .iter()
            .filter_map(|it| Some((it.name, fields_of(Some(it.value))?)))
            .collect();
        let mut kept = HashSet::new();
        let mut keep = |path| {
            let (reach, is_item) = self.reach_of_path(path, &known);
            self.keeps(reach).then(|| (kept.insert(path), reach, is_item))
        };

        let mut removed = Vec::from_iter(removed.iter().filter_map(|it| text_of(Some(it.value))));
        removed.retain(|path| keep(*path).is_some());
        out.subdocument(b"updatedFields", |out| {
            for field in updated {
                let Some((_, reach, is_item)) = keep(field.name) else { continue };
                let has_fields = fields_of(Some(field.value)).is_some();
                // A scalar has replaced whatever held the included fields.
                if matches!(reach, Reach::Part(_)) && !(self.excludes || has_fields || is_item) {
                    removed.push(field.name);
                }
                self.write(out, field, reach, is_item, 0);
            }
        });
        out.array(b"removedFields", |out| {
            (0..).zip(removed).for_each(|(index, path)| out.text(&index_name(index), path));
        });
        out.array(b"truncatedArrays", |out| {
            let path = |it| text_of(fields_of(Some(it))?.pick(["field"])[0]);
            let arrays =
                truncated.into_iter().filter(|it| path(it.value).and_then(&mut keep).is_some());
            (0..).zip(arrays).for_each(|(index, array)| out.copy_as(&index_name(index), array));
        });
        out.subdocument(b"disambiguatedPaths", |out| {
            disambiguated
                .into_iter()
                .filter(|it| kept.contains(it.name))
                .for_each(|it| out.copy(it));
        });
    }

    /// It also says whether the path ends at an array's element.
    fn reach_of_path(self, path: &[u8], known: &Disambiguated<'_>) -> (Reach<'a>, bool) {
        // `None` is an index.
        let names: Vec<Option<&[u8]>> = match known.get(path) {
            Some(parts) => elements(*parts).map(|part| text_of(Some(part.value))).collect(),
            None => (path.split(|byte| *byte == b'.').enumerate())
                .map(|(at, name)| (at == 0 || !is_number(name)).then_some(name))
                .collect(),
        };
        let reach =
            names.iter().flatten().fold(Reach::Part(self.tree), |reach, name| match reach {
                Reach::Part(tree) => tree.reach(name, self.excludes),
                decided => decided,
            });
        (reach, names.last() == Some(&None))
    }
}

/// Whether an event is an update that sets, removes and shortens nothing.
pub(super) fn is_empty_update(event: &RawDocument) -> bool {
    let is_empty =
        |part: Element<'_>| fields_of(Some(part.value)).is_some_and(|it| it.as_bytes().is_empty());
    let description = fields_of(Fields::of(event).pick(["updateDescription"])[0]);
    description.is_some_and(|description| elements(description).all(is_empty))
}

fn fields_of(value: Option<Value<'_>>) -> Option<Fields<'_>> {
    if let Value::Document(fields) | Value::Array(fields) = value? { Some(fields) } else { None }
}

fn text_of(value: Option<Value<'_>>) -> Option<&[u8]> {
    if let Value::Text(text) = value? { Some(text) } else { None }
}

fn is_number(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_digit)
}

fn index_name(index: usize) -> Vec<u8> {
    index.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use bson::{Bson, Document, doc};

    use super::*;

    fn project(excludes: bool, paths: &[&str], part: &str, value: Document) -> Document {
        let list = FieldList::new(paths).unwrap();
        let projection = Projection { excludes, ..Projection::including(&list) };
        let event = projection.apply(&RawDocumentBuf::try_from(&doc! { part: value }).unwrap());
        Document::try_from(event.get_document(part).unwrap()).unwrap()
    }

    #[test]
    fn a_path_passes_through_arrays_and_keeps_their_indexes() {
        let document = || {
            doc! { "_id": 1, "a": [5, { "s": 1, "t": 2 }, [{ "s": 3 }]], "a.s": 4, "b": 6, "c": 7 }
        };
        for part in ["fullDocument", "fullDocumentBeforeChange"] {
            assert_eq!(
                project(true, &["a.s", "b.s", "c"], part, document()),
                doc! { "_id": 1, "a": [5, { "t": 2 }, [{}]], "b": 6 }
            );
            assert_eq!(
                project(false, &["a.s", "b.s"], part, document()),
                doc! { "_id": 1, "a": [Bson::Null, { "s": 1 }, [{ "s": 3 }]], "a.s": 4 }
            );
        }
    }

    #[test]
    fn an_update_is_projected_through_parents_children_and_indexes() {
        let update = || {
            doc! {
                "updatedFields": {
                    "a": { "s": 1, "t": 2 }, "a.s.x": 3, "a.0.s": 4, "a.1": 5, "a.7.s": 6, "b": 8,
                },
                "removedFields": ["a.s", "a.t", "a.s.k.l"],
                "truncatedArrays": [{ "field": "a.s", "newSize": 1 }, { "field": "c", "newSize": 2 }],
                "disambiguatedPaths": { "a.7.s": ["a", "7", "s"], "a.s.k.l": ["a", "s", "k.l"] },
            }
        };
        assert_eq!(
            project(true, &["a.s", "b.s"], "updateDescription", update()),
            doc! {
                "updatedFields": { "a": { "t": 2 }, "a.1": 5, "a.7.s": 6, "b": 8 },
                "removedFields": ["a.t"],
                "truncatedArrays": [{ "field": "c", "newSize": 2 }],
                "disambiguatedPaths": { "a.7.s": ["a", "7", "s"] },
            }
        );
        assert_eq!(
            project(false, &["a.s", "b.s"], "updateDescription", update()),
            doc! {
                "updatedFields": { "a": { "s": 1 }, "a.s.x": 3, "a.0.s": 4, "a.1": Bson::Null },
                "removedFields": ["a.s", "a.s.k.l", "b"],
                "truncatedArrays": [{ "field": "a.s", "newSize": 1 }],
                "disambiguatedPaths": { "a.s.k.l": ["a", "s", "k.l"] },
            }
        );
    }
}
