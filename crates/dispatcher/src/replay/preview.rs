//! Reads what a replay would send, and publishes and stores nothing.

use dispatcher_config::Target;
use dispatcher_core::{Encoder, Entry, Fault, OnPoison, Record, Source};

use super::job::{Job, JobRun};
use super::request::ReplayRequest;
use super::resumable::Resumable;
use super::run::{REPLAYED, omissions};
use crate::feed::Feed;
use crate::resend::Counts;

/// How many messages a preview names. It counts the rest.
const LISTED_MESSAGES: usize = 100;
const READ_BYTES: usize = 256 << 10;

/// What [`Feed::preview_replay`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "a replay that would leave something out says so in `error`"]
pub struct ReplayPreview {
    /// Commits or outbox documents that would be sent.
    pub records: u64,
    /// The messages that they make.
    pub messages: u64,
    /// The total size of their bodies.
    pub bytes: u64,
    /// Poison commits that the replay would pass over or halt at.
    pub poison: u64,
    /// The first 100 messages.
    pub first: Vec<PreviewedMessage>,
    /// How the run would begin, if it belongs to a job.
    pub job: Option<JobRun>,
    /// Why the replay would be incomplete, if so.
    pub error: Option<Fault>,
}

/// One message of a [`ReplayPreview`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PreviewedMessage {
    /// Its message id.
    pub id: String,
    /// Its stream or ordering key.
    pub stream: Option<String>,
    /// `None` if it goes straight to a queue, or to standard output.
    pub exchange: Option<String>,
    /// The queue's name, if it goes straight to a queue.
    pub routing_key: String,
    /// The size of its body.
    pub bytes: usize,
}

impl Feed {
    /// Makes the checks of [`replay`](Self::replay), and reads and encodes all that it would send.
    /// For a job, that is what remains. It cannot tell which messages would match no queue.
    pub async fn preview_replay(&self, request: &ReplayRequest) -> Result<ReplayPreview, Fault> {
        self.validate_replay(request)?;
        let (mut preview, mut saved) = (ReplayPreview::default(), None);
        if let Some(job) = Job::of(self, request) {
            saved = job.inspect().await.map_err(|fault| self.named(fault))?;
            preview.job = Some(JobRun::of(saved.as_ref()));
        }
        let (start, earlier) = saved.map(|saved| (saved.position, saved.counts)).unzip();
        if preview.job != Some(JobRun::AlreadyFinished) {
            let mut source = Resumable::new(self.replay_source(request).await?);
            let read = async {
                let start = match start {
                    Some(start) => start,
                    None => source.now().await?,
                };
                source.open(&start).await?;
                self.fill_preview(&mut preview, &mut source, &request.target).await
            };
            read.await.map_err(|fault| self.named(fault))?;
        }
        let counts = Counts { published: preview.messages, unroutable: 0, poison: preview.poison };
        let total = counts.plus(earlier.unwrap_or_default());
        let error = preview.error.take().or_else(|| {
            let omitted = omissions(total, &request.target, self.settings.records)?;
            Some(omitted.with_context("the replay would end with this error"))
        });
        Ok(ReplayPreview { error, ..preview })
    }

    async fn fill_preview(
        &self,
        preview: &mut ReplayPreview,
        source: &mut impl Source,
        target: &Target,
    ) -> Result<(), Fault> {
        let mut encoder = self.new_encoder(REPLAYED);
        loop {
            for entry in source.read(READ_BYTES).await? {
                match entry {
                    Entry::Document(document) => {
                        self.add_to_preview(preview, encoder.encode(&document), target);
                    }
                    Entry::End => return Ok(()),
                    _ => {}
                }
                if preview.error.is_some() {
                    return Ok(());
                }
            }
        }
    }

    fn add_to_preview(&self, preview: &mut ReplayPreview, record: Record, target: &Target) {
        let reference = record.reference.clone();
        let messages = match self.messages_of(record) {
            Ok(messages) => messages,
            Err(poison) => {
                preview.poison += 1;
                let id = dispatcher_core::id::abbreviate(&reference.id).to_owned();
                if self.settings.on_poison == OnPoison::Halt {
                    let context = format!("the replay would halt at {id:?}");
                    preview.error = Some(poison.with_context(context));
                } else {
                    tracing::warn!(id, "the replay would pass over this: {}", poison.message());
                }
                return;
            }
        };
        preview.records += u64::from(!messages.is_empty());
        for message in messages {
            preview.messages += 1;
            preview.bytes += message.body.len() as u64;
            if preview.first.len() < LISTED_MESSAGES {
                let (exchange, routing_key) = match target {
                    Target::Feed => (message.exchange, message.routing_key),
                    Target::Exchange(name) => (Some(name.clone()), message.routing_key),
                    Target::Queue(name) => (None, name.clone()),
                };
                let (id, bytes) = (message.id, message.body.len());
                let stream = reference.ordering_key.clone();
                preview.first.push(PreviewedMessage { id, stream, exchange, routing_key, bytes });
            }
        }
    }
}
