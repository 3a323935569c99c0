//! Publishes a feed's stored commits again.

use dispatcher_config::Target;
use dispatcher_core::bson::DateTime;
use dispatcher_core::{Fault, FaultClass, OnUnroutable, RecordKind, Status};
use dispatcher_mongo_history::HistorySource;
use dispatcher_runtime::encode::Envelope;

use crate::feed::Feed;
use crate::keys::Content;
use crate::resend::Ending;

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
    /// Where they go.
    pub target: Target,
}

/// How a replay went.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "a replay that left something out says so in `error`"]
pub struct ReplayReport {
    /// Messages that reached a queue.
    pub published: u64,
    /// Messages that matched no queue.
    pub unroutable: u64,
    /// Poison commits that were passed over.
    pub poison: u64,
    /// Whether the replay reached the last commit.
    pub finished: bool,
    /// Why it is incomplete, if it is.
    pub error: Option<Fault>,
}

impl Feed {
    /// Publishes stored commits again, each stream in order, with the header `replayed`. The
    /// checkpoint is left alone.
    ///
    /// `progress` is told how many messages are published. If `stop` completes, the replay ends
    /// early with that fault as its `error`.
    ///
    /// # Errors
    ///
    /// The replay could not begin, or no stored commit matches the request.
    pub async fn replay(
        &self,
        request: &ReplayRequest,
        stop: impl Future<Output = Fault>,
        progress: impl FnMut(u64),
    ) -> Result<ReplayReport, Fault> {
        self.validate_replay(request)?;
        self.mongo.deployment().await?;
        let (database, collection) = (&self.keys.database, &self.keys.collection);
        self.mongo.require_collection(database, collection).await?;
        if let Some(warning) = self.mongo.missing_collection(database, collection).await {
            return Err(Fault::fatal(warning).with_fix("check the feed's database and collection"));
        }
        self.check_target(&request.target).await?;
        let source = self.replay_source(request);
        match source.require_match().await {
            // The replay itself retries, and logs why.
            Err(fault) if fault.class() == FaultClass::Transient => {}
            matched => matched.map_err(|fault| self.named(fault))?,
        }
        let mut settings = self.settings.clone();
        if matches!(request.target, Target::Queue(_)) {
            settings.on_unroutable = OnUnroutable::Warn;
        }
        let ports = (source, self.new_encoder(Some("replayed")), &request.target);
        let (status, ending) = self.resend(ports, settings, std::pin::pin!(stop), progress).await?;
        let finished = matches!(ending, Ending::Finished);
        let error = match ending {
            Ending::Finished => omissions(&status, &request.target, self.settings.records),
            Ending::Halted(fault) => Some(self.named(fault)),
            Ending::Interrupted(reason) => {
                Some(reason.with_fix("run the replay again; it starts over"))
            }
        };
        let Status { published, unroutable, quarantined: poison, .. } = status;
        Ok(ReplayReport { published, unroutable, poison, finished, error })
    }

    /// About how many messages a replay would publish. It is `None` for a feed of events or an
    /// outbox, and if
    /// counting fails or takes over 10 s.
    pub async fn replay_length(&self, request: &ReplayRequest) -> Option<u64> {
        if self.keys.publish != Content::Commits || self.validate_replay(request).is_err() {
            return None;
        }
        self.replay_source(request).count().await.ok()
    }

    fn replay_source(&self, request: &ReplayRequest) -> HistorySource {
        let source = request.since.into_iter().fold(self.history(), HistorySource::since);
        let source = request.until.into_iter().fold(source, HistorySource::until);
        request.stream.as_deref().into_iter().fold(source, HistorySource::stream)
    }

    fn validate_replay(&self, request: &ReplayRequest) -> Result<(), Fault> {
        if self.publishes_changes() {
            Err(Fault::config(format!(
                "the feed {:?} publishes changes, which are not stored",
                self.name
            ))
            .with_fix("replay works only for a feed that publishes commits, events or an outbox"))
        } else if request.since.zip(request.until).is_some_and(|(since, until)| since > until) {
            Err(Fault::config("--since is later than --until")
                .with_fix("swap the two times, or check their time zones"))
        } else if self.keys.envelope == Some(Envelope::MassTransit)
            && matches!(request.target, Target::Exchange(_))
        {
            Err(Fault::config("a MassTransit message goes to the exchange of its type")
                .with_fix("use --to-queue, or leave out --to-exchange"))
        } else {
            self.dispatcher().map(drop)
        }
    }
}

/// A script must not take a replay that left something out for a whole one.
fn omissions(status: &Status, target: &Target, records: RecordKind) -> Option<Fault> {
    let noun = records.noun();
    let count =
        |number: u64, noun: &str| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
    Some(if status.quarantined > 0 {
        Fault::fatal(format!(
            "passed over {}",
            count(status.quarantined, &format!("poison {noun}"))
        ))
        .with_fix(format!(
            "the log names each {noun} that cannot be published, and why; a replay does not \
                 put them in the quarantine"
        ))
    } else if status.published == 0 && status.unroutable == 0 && records == RecordKind::Outbox {
        Fault::fatal("nothing was published: no stored document matches").with_fix(
            "check --since and --until, and give --stream as the header aggregateId shows it",
        )
    } else if status.published == 0 && status.unroutable == 0 {
        Fault::fatal("nothing was published: no commit that matches has any events")
            .with_fix("to send commits that have no events, set publish = \"commits\"")
    } else if status.unroutable == 0 {
        return None;
    } else if matches!(target, Target::Queue(_)) {
        Fault::fatal("the queue was deleted during the replay")
            .with_fix("create the queue again, and repeat the replay")
    } else {
        let cause = match status.published {
            0 => "no message reached a queue".to_owned(),
            _ => format!("{} reached no queue", count(status.unroutable, "message")),
        };
        Fault::fatal(cause).with_fix("bind a queue to the exchange, or pass --to-queue")
    })
}
