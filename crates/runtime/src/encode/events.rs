//! One message for each event of a commit.

use bson::RawDocument;
use dispatcher_core::envelope::{MAGICBUS_CONTENT_TYPE, cloudevents, masstransit};
use dispatcher_core::{
    Commit, CommitEvent, Encoder, Fault, Header, HeaderValue, Message, Record, StreamId,
};

use super::{Commits, Template, poison};

/// Every event repeats its commit's headers, so a document of tiny events could fill any memory.
const MAX_BYTES_PER_COMMIT: usize = 256 << 20;
/// The spare capacity and the reference count that come with a body.
const BODY_OVERHEAD: usize = 128;

/// What surrounds an event in its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Envelope {
    /// The event alone, with its type in the message's `type` property.
    #[default]
    Magicbus,
    /// MassTransit's JSON envelope, sent to the fanout exchange of the message's type.
    MassTransit,
    /// CloudEvents 1.0, in the structured JSON format.
    CloudEvents,
}

/// Publishes each event of a commit as a message of its own, for bus subscribers.
///
/// The message id is `<commit id>:<index>`, or for MassTransit a UUIDv5 of that. The headers are
/// the commit's, with `commitId` and `commitSequence`. One poison event makes its commit poison.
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

    fn messages(&self, commit: &Commit<'_>) -> Result<Vec<Message>, Fault> {
        let events = commit.events()?;
        let own = [
            Some(("commitId".into(), HeaderValue::Text(commit.id().to_owned()))),
            commit.raw_sequence().map(|sequence| ("commitSequence".into(), sequence.into())),
        ];
        let headers = self.commits.headers(commit, own.into_iter().flatten());

        let mut messages = Vec::new();
        let mut bytes = 0;
        for (index, event) in events.enumerate() {
            let message = self.message(commit, index, event?, &headers);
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
        index: usize,
        event: CommitEvent<'_>,
        headers: &[Header],
    ) -> Result<Message, Fault> {
        let root = match self.envelope {
            Envelope::Magicbus => "",
            Envelope::MassTransit => "/message",
            Envelope::CloudEvents => "/data",
        };
        let (payload, exact) = self.commits.body.write(event.value(), root, commit.id())?;

        let event_type = event.event_type();
        let render = |template: &Option<Template>| match template {
            Some(template) => self.commits.render(template, commit, &event_type),
            None => event_type.to_string(),
        };
        let mut message = Message::new(format!("{}:{index}", commit.id()), payload);
        message.headers = headers.to_vec();
        message
            .headers
            .extend(exact.filter(|(name, _)| headers.iter().all(|(own, _)| own != name)));
        message.routing_key = render(&self.commits.routing_key);
        let name = render(&self.message_type);
        match self.envelope {
            Envelope::Magicbus => {
                message.content_type = MAGICBUS_CONTENT_TYPE.into();
                message.message_type = Some(name).filter(|name| !name.is_empty());
            }
            Envelope::MassTransit => wrap_masstransit(&mut message, commit, &name)?,
            Envelope::CloudEvents => self.wrap_cloudevent(&mut message, commit, name)?,
        }
        poison::check_names(message)
    }

    fn wrap_cloudevent(
        &self,
        message: &mut Message,
        commit: &Commit<'_>,
        name: String,
    ) -> Result<(), Fault> {
        if name.is_empty() {
            return Err(untyped("CloudEvents"));
        }
        let head = cloudevents::Head {
            id: &message.id,
            source: &self.source,
            event_type: &name,
            subject: &commit.stream_id().map(StreamId::text).unwrap_or_default(),
            time: commit.created(),
        };
        message.body = head.wrap(&message.body).into();
        message.content_type = cloudevents::CONTENT_TYPE.into();
        message.message_type = Some(name);
        Ok(())
    }
}

impl Encoder for Events {
    fn encode(&mut self, document: &RawDocument) -> Record {
        let commit = Commit::read(document);
        commit.to_record(self.messages(&commit))
    }

    fn uses_routing_keys(&self) -> bool {
        // MassTransit's messages go to the exchanges of their types.
        self.envelope != Envelope::MassTransit
    }
}

fn wrap_masstransit(message: &mut Message, commit: &Commit<'_>, name: &str) -> Result<(), Fault> {
    let exchange = masstransit::exchange(name);
    if exchange.is_empty() || exchange.ends_with(':') {
        return Err(untyped("MassTransit"));
    }
    // The broker would refuse the first kind, and silently declare another name for the second.
    if exchange.starts_with("amq.") || exchange.contains(['\r', '\n']) {
        return Err(Fault::poison("the message type starts with `amq.` or holds a line break, so it cannot name an exchange")
            .with_fix("change the message_type template"));
    }
    if !message.body.starts_with(b"{") {
        return Err(Fault::poison("it is not a document, and MassTransit reads only objects")
            .with_fix("use another envelope"));
    }
    let urn = masstransit::urn(name);
    let headers: Vec<_> =
        message.headers.iter().map(|(name, value)| (&**name, serde_json::json!(value))).collect();
    let head = masstransit::Head {
        message_id: masstransit::guid(&message.id),
        correlation_id: None,
        message_types: &[&urn],
        sent_time: commit.created(),
        headers: &headers,
    };
    message.body = head.wrap(&message.body).into();
    message.id = head.message_id.to_string();
    message.content_type = masstransit::CONTENT_TYPE.into();
    message.message_type = Some(urn);
    message.exchange = Some(exchange);
    Ok(())
}

fn untyped(envelope: &str) -> Fault {
    Fault::poison(format!("it has no type, and {envelope} needs one"))
        .with_fix("set a message_type that does not depend on {eventType}")
}

fn header_bytes(header: &Header) -> usize {
    size_of_val(header) + if let HeaderValue::Text(text) = &header.1 { text.len() } else { 0 }
}
