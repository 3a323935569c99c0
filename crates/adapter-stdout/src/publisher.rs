//! The publisher port.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use dispatcher_core::{CorrelationId, Fault, Header, Message, Outcome, Publisher, Tag};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::task::JoinHandle;

/// Writes JSON lines. Several publishers on standard output never mix their lines.
pub struct StdoutPublisher {
    output: Arc<Mutex<dyn Write + Send>>,
    feed: Option<String>,
    /// Lines that wait for the write before them. The feed's window bounds them.
    queued: (Vec<Tag>, Vec<u8>),
    writing: Option<(Vec<Tag>, JoinHandle<io::Result<()>>)>,
}

impl StdoutPublisher {
    /// Writes to standard output.
    pub fn new() -> Self {
        Self::to(io::stdout())
    }

    /// Writes to `output`, from a thread that may block.
    pub fn to(output: impl Write + Send + 'static) -> Self {
        let output = Arc::new(Mutex::new(output));
        Self { output, feed: None, queued: Default::default(), writing: None }
    }

    /// Adds a `feed` field to each line.
    #[must_use]
    pub fn feed(mut self, name: impl Into<String>) -> Self {
        self.feed = Some(name.into());
        self
    }

    fn write_queued(&mut self) {
        if self.writing.is_some() || self.queued.0.is_empty() {
            return;
        }
        let (tags, lines) = std::mem::take(&mut self.queued);
        let output = Arc::clone(&self.output);
        let write = tokio::task::spawn_blocking(move || {
            let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
            output.write_all(&lines).and_then(|()| output.flush())
        });
        self.writing = Some((tags, write));
    }
}

impl Default for StdoutPublisher {
    fn default() -> Self {
        Self::new()
    }
}

impl Publisher for StdoutPublisher {
    async fn connect(&mut self) -> Result<(), Fault> {
        self.queued = Default::default();
        // A write cannot be called back, so later lines still have to wait for it.
        if let Some((tags, _)) = &mut self.writing {
            tags.clear();
        }
        Ok(())
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        let mut line = Line::new(self.feed.as_deref(), message)
            .and_then(|line| serde_json::to_vec(&line))
            .map_err(|error| Fault::poison(format!("the body is not JSON: {error}")))?;
        // In valid JSON a line break can only be white space.
        line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        line.push(b'\n');
        self.queued.0.push(tag);
        if self.queued.1.is_empty() {
            // Moved, so that a large message is not copied once more.
            self.queued.1 = line;
        } else {
            self.queued.1.append(&mut line);
        }
        self.write_queued();
        Ok(())
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        while let Some((tags, write)) = &mut self.writing {
            let written = write.await.unwrap_or_else(|error| Err(io::Error::other(error)));
            let tags = std::mem::take(tags);
            self.writing = None;
            // Part of a line may be out, so writing it again would give the reader a broken one.
            written.map_err(|error| {
                Fault::fatal(format!("cannot write to the output: {error}")).with_fix(
                    "check the program that reads the output, or the disk that it is written to",
                )
            })?;
            self.write_queued();
            if !tags.is_empty() {
                return Ok(tags.into_iter().map(|tag| (tag, Outcome::Confirmed)).collect());
            }
        }
        std::future::pending().await
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    feed: Option<&'a str>,
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    exchange: Option<&'a str>,
    routing_key: &'a str,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    message_type: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_id: Option<&'a str>,
    content_type: &'a str,
    headers: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl<'a> Line<'a> {
    fn new(feed: Option<&'a str>, message: &'a Message) -> serde_json::Result<Self> {
        let header = |(name, value): &Header| (name.to_string(), serde_json::json!(value));
        let body = match serde_json::from_slice(&message.body) {
            Err(_) if !message.content_type.contains("json") => None,
            json => Some(json?),
        };
        Ok(Self {
            feed,
            id: &message.id,
            exchange: message.exchange.as_deref(),
            routing_key: &message.routing_key,
            message_type: message.message_type.as_deref(),
            correlation_id: match &message.correlation_id {
                CorrelationId::Text(id) => Some(id),
                _ => None,
            },
            content_type: &message.content_type,
            headers: message.headers.iter().map(header).collect(),
            body,
            body_base64: body.is_none().then(|| BASE64_STANDARD.encode(&message.body)),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use dispatcher_core::FaultClass;

    use super::*;

    #[tokio::test]
    async fn a_message_is_one_line_with_its_body_untouched() {
        let (reader, writer) = io::pipe().unwrap();
        let mut publisher = StdoutPublisher::to(writer).feed("acme");
        let mut message = Message::new("c1", b"{\"n\":1e+21,\n\"s\":\"a\\nb\"}".to_vec());
        message.headers.push(("streamId".into(), dispatcher_core::HeaderValue::Integer(7)));

        publisher.publish(Tag(1), &message).await.unwrap();

        assert_eq!(publisher.outcomes().await.unwrap(), [(Tag(1), Outcome::Confirmed)]);
        assert_eq!(
            BufReader::new(reader).lines().next().unwrap().unwrap(),
            r#"{"feed":"acme","id":"c1","routingKey":"","contentType":"application/json","#
                .to_owned()
                + r#""headers":{"streamId":7},"body":{"n":1e+21,"s":"a\nb"}}"#
        );
    }

    #[tokio::test]
    async fn nothing_is_confirmed_before_it_is_written_and_a_cancelled_wait_loses_nothing() {
        let (reader, writer) = io::pipe().unwrap();
        let mut publisher = StdoutPublisher::to(writer);
        let larger_than_a_pipe = format!("\"{}\"", "x".repeat(1 << 21)).into_bytes();
        publisher.publish(Tag(1), &Message::new("big", larger_than_a_pipe)).await.unwrap();
        publisher.publish(Tag(2), &Message::new("next", b"1".to_vec())).await.unwrap();
        tokio::select! {
            biased;
            outcomes = publisher.outcomes() => panic!("too early: {outcomes:?}"),
            () = tokio::task::yield_now() => {}
        }

        let lines = std::thread::spawn(|| BufReader::new(reader).lines().take(2).count());

        assert_eq!(publisher.outcomes().await.unwrap(), [(Tag(1), Outcome::Confirmed)]);
        assert_eq!(publisher.outcomes().await.unwrap(), [(Tag(2), Outcome::Confirmed)]);
        assert_eq!(lines.join().unwrap(), 2);
    }

    #[tokio::test]
    async fn a_closed_pipe_halts_the_feed_and_a_body_that_is_not_json_is_poison() {
        let (_, writer) = io::pipe().unwrap();
        let mut publisher = StdoutPublisher::to(writer);

        let refused = publisher.publish(Tag(1), &Message::new("a", b"<a/>".to_vec())).await;
        publisher.publish(Tag(2), &Message::new("b", b"{}".to_vec())).await.unwrap();

        assert_eq!(refused.unwrap_err().class(), FaultClass::Poison);
        assert_eq!(publisher.outcomes().await.unwrap_err().class(), FaultClass::Fatal);
    }
}
