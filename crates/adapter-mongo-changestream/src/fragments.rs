//! Joins the fragments into which the server splits an event of over 16 MiB.

use std::borrow::Cow;

use bson::{RawDocument, RawDocumentBuf};
use dispatcher_core::raw::Fields;

use crate::builder::{Builder, elements};

/// Each fragment has some of the event's top-level fields.
#[derive(Debug, Default)]
pub(crate) struct Fragments {
    received: Vec<RawDocumentBuf>,
    /// Whether the last event was a fragment. The server can resume after one only if it splits the
    /// event in the same way again, which a looked-up document does not promise.
    pub(crate) is_at_fragment: bool,
}

impl Fragments {
    /// The whole event, once its last fragment has come.
    pub(crate) fn join<'a>(&mut self, event: &'a RawDocument) -> Option<Cow<'a, RawDocument>> {
        let split = event.get_document("splitEvent");
        self.is_at_fragment = split.is_ok();
        let Ok(split) = split else { return Some(Cow::Borrowed(event)) };
        if split.get("fragment").ok() != split.get("of").ok() {
            self.received.push(event.to_owned());
            return None;
        }
        let earlier = std::mem::take(&mut self.received);
        let earlier = earlier.iter().flat_map(|it| elements(Fields::of(it)));
        let all = elements(Fields::of(event)).chain(earlier.filter(|it| it.name != b"_id"));
        Some(Cow::Owned(Builder::document(|out| {
            all.filter(|it| it.name != b"splitEvent").for_each(|it| out.copy(it));
        })))
    }
}
