//! What a replay is asked to send, and the source that reads it.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use dispatcher_config::Target;
use dispatcher_core::bson::{Bson, DateTime};
use dispatcher_core::{Fault, FaultClass, id};
use dispatcher_mongo_history::HistorySource;
use dispatcher_runtime::encode::Envelope;

use crate::feed::Feed;
use crate::keys::Content;

const MAX_IDS: usize = 1000;
const MAX_JOB_NAME_BYTES: usize = 64;

/// Which commits to replay, and where to. By default all go to the feed's own destination.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReplayRequest {
    /// Only commits made at or after this time.
    pub since: Option<DateTime>,
    /// Only commits made up to this time.
    pub until: Option<DateTime>,
    /// Only this stream.
    pub stream: Option<String>,
    /// Only these values of `commitSequence`. It needs a `stream`.
    pub sequence: Option<RangeInclusive<i64>>,
    /// Only the commits with these ids, of which there may be 1,000. No other selection goes with it.
    pub ids: Vec<String>,
    /// Where they go.
    pub target: Target,
    /// The most messages to send in a second.
    pub rate: Option<NonZeroU32>,
    /// The name under which the progress is saved. A later replay with the same name continues.
    pub job: Option<String>,
}

impl ReplayRequest {
    /// The selection and the target, as flags. A job stores this text and compares it, so a change
    /// to it would refuse the jobs of earlier releases.
    pub(super) fn identity(&self) -> String {
        let time = |time: DateTime| {
            time.try_to_rfc3339_string().unwrap_or_else(|_| time.timestamp_millis().to_string())
        };
        let end = |end: i64, open: i64| if end == open { String::new() } else { end.to_string() };
        let ids = BTreeSet::from_iter(&self.ids);
        let flags = [
            self.since.map(|since| format!("--since {}", time(since))),
            self.until.map(|until| format!("--until {}", time(until))),
            self.stream.as_ref().map(|stream| format!("--stream {}", serde_json::json!(stream))),
            self.sequence.as_ref().map(|range| {
                let (first, last) = (end(*range.start(), i64::MIN), end(*range.end(), i64::MAX));
                format!("--sequence {first}..{last}")
            }),
            (!ids.is_empty()).then(|| {
                let digest = id::digest(serde_json::json!(ids).to_string().as_bytes());
                format!("--id (a list of {} with the digest {digest})", ids.len())
            }),
            match &self.target {
                Target::Feed => None,
                Target::Exchange(name) => Some(format!("--to-exchange {name}")),
                Target::Queue(name) => Some(format!("--to-queue {name}")),
            },
        ];
        Vec::from_iter(flags.into_iter().flatten()).join(" ")
    }

    /// The cause and the fix, if the request contradicts itself.
    fn mistake(&self) -> Option<(&'static str, &'static str)> {
        let is_name = |name: &String| {
            (1..=MAX_JOB_NAME_BYTES).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let has_filter = self.since.or(self.until).is_some() || self.stream.is_some();
        Some(if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            ("--since is later than --until", "swap the two times, or check their time zones")
        } else if self.sequence.is_some() && self.stream.is_none() {
            ("--sequence counts within one stream", "add --stream")
        } else if self.sequence.as_ref().is_some_and(RangeInclusive::is_empty) {
            ("--sequence ends before it starts", "write the lower number first, as in 5..9")
        } else if !self.ids.is_empty() && has_filter {
            ("--id cannot be combined with --since, --until or --stream", "leave those out")
        } else if self.ids.len() > MAX_IDS {
            ("--id is given more than 1,000 times", "divide the ids among several replays")
        } else if !self.job.iter().all(is_name) {
            ("--job has an invalid name", "use 1 to 64 ASCII letters, digits, - and _")
        } else {
            return None;
        })
    }
}

impl Feed {
    /// About how many messages a replay would publish. It is `None` for a feed of events, an outbox,
    /// given ids or a job, and if counting fails or takes over 10 s.
    pub async fn replay_length(&self, request: &ReplayRequest) -> Option<u64> {
        let is_countable = self.keys.publish == Content::Commits
            && request.ids.is_empty()
            && request.job.is_none();
        if !is_countable || self.validate_replay(request).is_err() {
            return None;
        }
        self.filtered_history(request).count().await.ok()
    }

    pub(super) fn validate_replay(&self, request: &ReplayRequest) -> Result<(), Fault> {
        if self.publishes_changes() {
            Err(Fault::config(format!(
                "the feed {:?} publishes changes, which are not stored",
                self.name
            ))
            .with_fix("replay works only for a feed that publishes commits, events or an outbox"))
        } else if let Some((cause, fix)) = request.mistake() {
            Err(Fault::config(cause).with_fix(fix))
        } else if request.sequence.is_some() && self.outbox.is_some() {
            Err(Fault::config("an outbox's documents have no commitSequence")
                .with_fix("leave out --sequence; --id, --since and --until select documents"))
        } else if self.keys.envelope == Some(Envelope::MassTransit)
            && matches!(request.target, Target::Exchange(_))
        {
            Err(Fault::config("a MassTransit message goes to the exchange of its type")
                .with_fix("use --to-queue, or leave out --to-exchange"))
        } else {
            self.validate_publisher()
        }
    }

    /// Checks the collection and the target, and that a stored commit matches the request.
    pub(super) async fn replay_source(
        &self,
        request: &ReplayRequest,
    ) -> Result<HistorySource, Fault> {
        self.mongo.deployment().await?;
        let (database, collection) = (&self.keys.database, &self.keys.collection);
        self.mongo.require_collection(database, collection).await?;
        if let Some(warning) = self.mongo.missing_collection(database, collection).await {
            return Err(Fault::fatal(warning).with_fix("check the feed's database and collection"));
        }
        self.check_target(&request.target).await?;
        if !request.ids.is_empty() {
            let ids = self.document_ids(&request.ids).await.map_err(|fault| self.named(fault))?;
            return Ok(self.history().documents(ids));
        }
        let source = self.filtered_history(request);
        match source.require_match().await {
            // The replay itself retries, and logs why.
            Err(fault) if fault.class() == FaultClass::Transient => Ok(source),
            matched => matched.map(|()| source).map_err(|fault| self.named(fault)),
        }
    }

    fn filtered_history(&self, request: &ReplayRequest) -> HistorySource {
        let source = request.since.into_iter().fold(self.history(), HistorySource::since);
        let source = request.until.into_iter().fold(source, HistorySource::until);
        let source = request.sequence.clone().into_iter().fold(source, HistorySource::sequence);
        request.stream.as_deref().into_iter().fold(source, HistorySource::stream)
    }

    /// The `_id` of each document that has one of `ids`. It fails unless all are stored.
    async fn document_ids(&self, ids: &[String]) -> Result<Vec<Bson>, Fault> {
        let (lookup, mut found, mut missing) = (self.lookup(), Vec::new(), Vec::new());
        for id in ids {
            let documents = lookup.find(id).await?;
            missing.extend(documents.is_empty().then_some(id));
            found.extend(documents.iter().map(|document| id::document_id(document, None)));
        }
        let noun = self.settings.records.noun();
        if found.contains(&Bson::Null) {
            return Err(Fault::fatal(format!("a {noun} has an _id that no query can match"))
                .with_fix("select it with --stream, --since and --until"));
        }
        if missing.is_empty() {
            return Ok(found);
        }
        Err(Fault::fatal(format!("no stored {noun} has the id {missing:?}, so nothing was sent"))
            .with_fix("correct or leave out that id; `dispatcherd trace ID` searches every feed"))
    }
}
