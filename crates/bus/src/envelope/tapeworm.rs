//! Commits as dispatcherd sends them.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Contents, Envelope, object};
use crate::{BoxError, Outgoing, Properties};

/// A tapeworm commit, as dispatcherd sends it. Commits are ordered by their `streamId`.
///
/// A [`Consumer`](crate::Consumer) gets the whole commit. A [`Subscriber`](crate::Subscriber) gets
/// each whole event in turn, by its `type`, and reads the commit with
/// [`Message::envelope`](crate::Message::envelope). Events whose type has no handler are passed
/// over, and a commit whose events or their types cannot be read goes to the failure queue.
/// Middleware runs once for a commit, it is acked once, and a retry starts at its first event.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tapeworm;

#[derive(Deserialize)]
struct Commit<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow, rename = "streamId")]
    stream_id: Option<&'a RawValue>,
    #[serde(borrow)]
    events: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Typed {
    r#type: String,
}

impl Envelope for Tapeworm {
    fn wrap(&self, message: &mut Outgoing) -> Result<(), BoxError> {
        if let Some(id) = Commit::read(&message.json)?.id {
            message.properties.message_id = Some(text(id));
        }
        message.properties.content_type = Some("application/json".to_owned());
        Ok(())
    }

    fn open<'a>(
        &self,
        json: &'a str,
        properties: &mut Properties,
    ) -> Result<Contents<'a>, BoxError> {
        let commit = Commit::read(json)?;
        if properties.message_id.is_none() {
            properties.message_id = commit.id.map(text).filter(|id| !id.is_empty());
        }
        // Unreadable events fail the commit later, when its stream is known and can be held.
        let events = commit.events().unwrap_or_default();
        let mut contents = Contents::new(json, events.into_iter().filter_map(event_type));
        contents.ordering_key = commit.stream_id.map(text);
        Ok(contents)
    }

    fn events<'a>(&self, data: &'a str) -> Result<Option<Vec<Contents<'a>>>, BoxError> {
        let events = Commit::read(data)?.events().ok_or("the commit has no array `events`")?;
        Ok(Some(events.into_iter().map(|event| Contents::new(event, event_type(event))).collect()))
    }

    fn is_ordered(&self) -> bool {
        true
    }
}

impl<'a> Commit<'a> {
    fn read(json: &'a str) -> Result<Self, BoxError> {
        let commit: Self = object("a commit", json)?;
        // Otherwise any object would pass for an empty commit, and be acked unseen.
        if commit.stream_id.is_none() && commit.events.is_none() {
            return Err("not a commit: it has no `streamId` and no `events`".into());
        }
        Ok(commit)
    }

    fn events(&self) -> Option<Vec<&'a str>> {
        let events: Vec<&RawValue> = serde_json::from_str(self.events?.get()).ok()?;
        Some(events.into_iter().map(RawValue::get).collect())
    }
}

fn event_type(event: &str) -> Option<String> {
    object::<Typed>("an event", event).ok().map(|event| event.r#type)
}

/// Ids may be numbers.
fn text(id: &RawValue) -> String {
    serde_json::from_str(id.get()).unwrap_or_else(|_| id.get().to_owned())
}
