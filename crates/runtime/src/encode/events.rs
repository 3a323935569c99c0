//! One message for each event of a commit.

use bson::RawDocument;
use dispatcher_core::envelope::cloudevents;
use dispatcher_core::{Commit, CommitEvent, Encoder, Fault, Header, HeaderValue, Message, Record};

use super::envelope::{Attributes, Payload};
use super::template::Values;
use super::{Commits, Envelope, Template, poison};

/// Every event repeats its commit's headers, so a document of tiny events could fill any memory.
const MAX_BYTES_PER_COMMIT: usize = 256 << 20;
/// The spare capacity and the reference count that come with a body.
const BODY_OVERHEAD: usize = 128;

/// Publishes each event of a commit as a message of its own, for bus subscribers.
///
/// The message id is `<commit id>:<index>`, or for MassTransit a UUIDv5 of that. The headers are
/// the commit's, with `commitId` and `commitSequence`. One poison event makes its commit poison. A
/// JSON Pointer in a template looks in the event, and then in its commit.
#[derive(Clone, Debug)]
pub struct Events {
    commits: Commits,
    envelope: Envelope,
    message_type: Option<Template>,
    source: String,
}

impl Events {
    /// Takes its settings from `commits`, except that the routing key defaults to `{eventType}`.
    pub fn new(commits: Commits, envelope: Envelope) -> Self {
        let source = cloudevents::source(&[&commits.database, &commits.collection]);
        Self { commits, envelope, message_type: None, source }
    }

    /// Replaces `{eventType}` as the message's type. For MassTransit it gives `Namespace:Type`,
    /// with or without `urn:message:` before it.
    #[must_use]
    pub fn message_type(mut self, template: Template) -> Self {
        self.message_type = Some(template);
        self
    }

    fn messages(&self, commit: &Commit<'_>, values: Values<'_>) -> Result<Vec<Message>, Fault> {
        let events = commit.events()?;
        let own = [
            Some(("commitId".into(), HeaderValue::Text(commit.id().to_owned()))),
            commit.raw_sequence().map(|sequence| ("commitSequence".into(), sequence.into())),
        ];
        let mut headers = self.commits.standard_headers(commit);
        headers.extend(own.into_iter().flatten());

        let mut messages = Vec::new();
        let mut bytes = 0;
        for (index, event) in events.enumerate() {
            let message = self.message(commit, (index, event?), &headers, values);
            let message =
                message.map_err(|fault| fault.with_context(format_args!("event {index}")))?;
            bytes += size_of::<Message>() + message.body.len() + BODY_OVERHEAD;
            bytes += message.headers.iter().map(header_bytes).sum::<usize>();
            if bytes > MAX_BYTES_PER_COMMIT {
                let limit = MAX_BYTES_PER_COMMIT >> 20;
                return Err(Fault::poison(format!(
                    "the commit's events make over {limit} MiB of messages"
                ))
                .with_fix("write fewer events in future commits"));
            }
            messages.push(message);
        }
        Ok(messages)
    }

    fn message(
        &self,
        commit: &Commit<'_>,
        (index, event): (usize, CommitEvent<'_>),
        headers: &[Header],
        values: Values<'_>,
    ) -> Result<Message, Fault> {
        let (payload, exact_values) =
            self.commits.body.write(event.value(), self.envelope.root(), commit.id())?;
        let event_type = event.event_type();
        let documents = [Some(event.value()), values.documents[1]];
        let values = Values { event_type: &event_type, documents, ..values };
        let render = |template: &Option<Template>| match template {
            Some(template) => template.render(&values),
            None => event_type.to_string(),
        };
        let mut message = Message::new(format!("{}:{index}", commit.id()), payload);
        message.headers = headers.to_vec();
        message.headers.extend(exact_values);
        self.commits.headers.apply(&mut message.headers, &values)?;
        message.routing_key = render(&self.commits.routing_key);
        message.message_type = Some(render(&self.message_type)).filter(|name| !name.is_empty());
        let about = Attributes {
            payload: Payload::Json,
            source: &self.source,
            subject: values.stream_id,
            time: commit.created(),
        };
        self.envelope.wrap(&mut message, &about)?;
        poison::check_names(message)
    }
}

impl Encoder for Events {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let commit = Commit::read(document);
        commit.to_record(self.commits.with_values(&commit, |values| self.messages(&commit, values)))
    }

    fn uses_routing_keys(&self) -> bool {
        self.envelope.uses_routing_keys()
    }
}

fn header_bytes(header: &Header) -> usize {
    let (name, value) = header;
    let text = if let HeaderValue::Text(text) = value { text.len() } else { 0 };
    size_of_val(header) + name.len() + text
}
