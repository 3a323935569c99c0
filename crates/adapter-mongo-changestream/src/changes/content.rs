//! Decides which events are sent, and what they hold.

use std::time::{Duration, Instant};

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, cstr, doc};
use dispatcher_core::raw::{Fields, Value};
use dispatcher_core::{Entry, Fault};
use dispatcher_mongo_link::{Cursor, MongoLink};
use tracing::warn;

use super::lookup;
use super::matching::Matcher;
use super::projection::{Projection, is_empty_update};
use crate::builder::{Builder, elements};
use crate::options::{ChangeOptions, FieldList, Filter, FullDocument};

const AFTER: &str = "fullDocument";
const BEFORE: &str = "fullDocumentBeforeChange";
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Content {
    matcher: Matcher,
    lookups: Cursor,
    is_validated: bool,
    warned_at: Option<Instant>,
}

/// What the filter says about one state of a document.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Matches,
    Differs,
    /// The event does not have that state.
    Absent,
    TooLarge,
}

impl Content {
    pub(super) fn new(link: &MongoLink, database: &str) -> Self {
        let lookups = Cursor::new(link, database, "look up a changed document".to_owned());
        Self {
            matcher: Matcher::new(link, database),
            lookups,
            is_validated: false,
            warned_at: None,
        }
    }

    /// Fails if MongoDB refuses the filter or a list of fields.
    pub(super) async fn validate(&mut self, options: &ChangeOptions) -> Result<(), Fault> {
        if self.is_validated {
            return Ok(());
        }
        let project = |list: &Option<FieldList>, includes| {
            list.as_ref().map(|list| doc! { "$project": list.projection(includes) })
        };
        let stages = [
            ("filter", options.filter.as_ref().map(|filter| doc! { "$match": filter.whole() })),
            ("include_fields", project(&options.include_fields, true)),
            ("exclude_fields", project(&options.exclude_fields, false)),
        ];
        for (key, stage) in stages {
            let Some(stage) = stage else { continue };
            self.matcher.validate(key, &stage).await?;
        }
        self.is_validated = true;
        Ok(())
    }

    /// Takes out the events that the filter hides, and the fields that must not be sent.
    pub(super) async fn prepare(
        &mut self,
        options: &ChangeOptions,
        entries: &mut Vec<Entry>,
    ) -> Result<(), Fault> {
        if options.document_source() == Some(FullDocument::Lookup) {
            for event in events(entries) {
                lookup::complete(&mut self.lookups, event).await?;
            }
        }
        if options.before || options.document_source().is_some() {
            events(entries).for_each(|event| self.mark_missing_images(options, event));
        }
        if let Some(filter) = &options.filter {
            self.filter(filter, entries).await?;
        }
        let including = options.include_fields.as_ref().map(Projection::including);
        let excluding = options.exclude_fields.as_ref().map(Projection::excluding);
        for projection in including.into_iter().chain(excluding) {
            events(entries).for_each(|event| *event = projection.apply(event));
        }
        Ok(())
    }

    fn mark_missing_images(&mut self, options: &ChangeOptions, event: &mut RawDocumentBuf) {
        let [after, before] = Fields::of(event).pick([AFTER, BEFORE]);
        let (operation, source) = (operation(event), options.document_source());
        let lacks_after = source.is_some() && operation == "update" && after.is_none();
        let lacks_before = options.before && could_leave(operation) && before.is_none();
        // A lookup finds nothing whenever the document has been deleted since.
        let is_unexpected = lacks_before || lacks_after && source == Some(FullDocument::PostImage);
        if is_unexpected && self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            warn!(
                collection = event.get_document("ns").and_then(|ns| ns.get_str("coll")).ok(),
                fix = "run `dispatcherd check`; if it passes, the image has expired, or is from \
                       before images were enabled",
                "MongoDB has no image of a changed document, so its message says `unavailable`"
            );
        }
        if lacks_after || lacks_before {
            let names = [lacks_after.then_some("document"), lacks_before.then_some("before")];
            event.append(cstr!("unavailable"), RawArrayBuf::from_iter(names.into_iter().flatten()));
        }
    }

    /// The entries are all from the change stream, which has applied a part of the filter, or all
    /// from a snapshot.
    async fn filter(&mut self, filter: &Filter, entries: &mut Vec<Entry>) -> Result<(), Fault> {
        let is_snapshot = events(entries).any(|event| operation(event) == "read");
        if !is_snapshot && !filter.reads_document() {
            return Ok(());
        }
        let mut candidates = Vec::new();
        let asked = Vec::from_iter(events(entries).map(|event| {
            [AFTER, BEFORE].map(|image| {
                candidates.push(candidate(filter, event, image)?);
                Some(candidates.len() - 1)
            })
        }));
        let condition = if is_snapshot { filter.whole() } else { filter.on_document() };
        let results = self.matcher.evaluate(condition, candidates).await;
        let results = results
            .map_err(|error| filter.failure(&error).unwrap_or_else(|| error.into_read_fault()))?;
        let state = |index: Option<usize>| match index.and_then(|index| results.get(index)) {
            None => State::Absent,
            Some(None) => State::TooLarge,
            Some(Some(true)) => State::Matches,
            Some(Some(false)) => State::Differs,
        };
        let (fields, mut states) = (filter.document_fields(), asked.iter().map(|it| it.map(state)));
        entries.retain_mut(|entry| match entry {
            Entry::Document(event) => {
                states.next().is_some_and(|it| admit(event, it, fields.as_ref()))
            }
            _ => true,
        });
        Ok(())
    }
}

/// Whether to send the event. Of a document that may never have matched, it keeps only the
/// `fields` that the filter reads.
fn admit(
    event: &mut RawDocumentBuf,
    [after, before]: [State; 2],
    fields: Option<&FieldList>,
) -> bool {
    match (operation(event), after, before) {
        (_, State::Matches, _) => return true,
        (_, State::TooLarge, _) => {
            event.append(cstr!("tooLarge"), true);
            return true;
        }
        ("read", ..) | ("delete", _, State::Differs) | (_, State::Differs, State::Differs) => {
            return false;
        }
        (operation, ..) if !could_leave(operation) => return true,
        (_, _, State::Matches) => {}
        _ => {
            let none = FieldList::of_paths(Vec::new());
            *event = Projection::including(fields.unwrap_or(&none)).keeping_key().apply(event);
            if after == State::Differs && fields.is_some() && is_empty_update(event) {
                return false;
            }
        }
    }
    if after == State::Differs {
        event.append(cstr!("matches"), false);
    }
    true
}

/// What the filter reads of the event, with `image` as its document. A read stands as an insert.
fn candidate(filter: &Filter, event: &RawDocument, image: &str) -> Option<RawDocumentBuf> {
    let (operation, all) = (operation(event), || elements(Fields::of(event)));
    let is_image = |name, value| name == image.as_bytes() && matches!(value, Value::Document(_));
    let document = all().find(|it| is_image(it.name, it.value))?;
    (operation == "read" || could_leave(operation)).then(|| {
        Builder::document(|out| {
            for element in all().filter(|it| filter.reads(it.name) && it.name != AFTER.as_bytes()) {
                match element.name {
                    b"operationType" if operation == "read" => out.text(element.name, b"insert"),
                    _ => out.copy(element),
                }
            }
            if filter.reads_document() {
                out.copy_as(AFTER.as_bytes(), document);
            }
        })
    })
}

/// Whether the write can take a document out of a filter's set.
fn could_leave(operation: &str) -> bool {
    matches!(operation, "update" | "replace" | "delete")
}

pub(super) fn operation(event: &RawDocument) -> &str {
    event.get_str("operationType").unwrap_or_default()
}

fn events(entries: &mut [Entry]) -> impl Iterator<Item = &mut RawDocumentBuf> {
    entries.iter_mut().filter_map(|entry| match entry {
        Entry::Document(event) => Some(event),
        _ => None,
    })
}
