//! Runs a replay, and judges whether it was complete.

use std::num::NonZeroUsize;
use std::pin::pin;

use dispatcher_config::Target;
use dispatcher_core::{Fault, OnUnroutable, RecordKind, Settings};
use dispatcher_mongo_history::HistorySource;

use super::job::{Job, JobRun};
use super::paced::Paced;
use super::request::ReplayRequest;
use super::resumable::Resumable;
use crate::feed::Feed;
use crate::resend::{Counts, Ending, NoStore, Resend};

/// The header that is `true` on every message of a replay.
pub(super) const REPLAYED: Option<&str> = Some("replayed");

/// How a replay went. The numbers are those of this run, without any earlier run of its job.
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
    /// How this run began, if it belongs to a job.
    pub job: Option<JobRun>,
    /// Why it is incomplete, if it is. This covers every run of a job.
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
        let (mut stop, job) = (pin!(stop), Job::of(self, request));
        let saved = match &job {
            Some(job) => tokio::select! {
                saved = job.inspect_when_free() => saved.map_err(|fault| self.named(fault))?,
                reason = &mut stop => return Err(reason),
            },
            None => None,
        };
        let run = job.as_ref().map(|_| JobRun::of(saved.as_ref()));
        let (counts, ending) = if run == Some(JobRun::AlreadyFinished) {
            (Counts::default(), Ending::Finished)
        } else {
            let source = tokio::select! {
                source = self.replay_source(request) => source?,
                reason = &mut stop => return Err(reason),
            };
            self.prepare_replay(request, source, job)?.run(stop, progress).await
        };
        let finished = matches!(ending, Ending::Finished);
        let error = match ending {
            Ending::Finished => {
                let total = saved.map_or(counts, |saved| saved.counts.plus(counts));
                omissions(total, &request.target, self.settings.records)
            }
            Ending::Halted(fault) => Some(self.named(fault)),
            Ending::Interrupted(reason) if run.is_some() => {
                Some(reason.with_fix("run the same command again; the job continues"))
            }
            Ending::Interrupted(reason) => Some(reason.with_fix(
                "run the replay again; it starts over, while one with --job NAME can continue",
            )),
        };
        let Counts { published, unroutable, poison } = counts;
        Ok(ReplayReport { published, unroutable, poison, finished, job: run, error })
    }

    fn prepare_replay(
        &self,
        request: &ReplayRequest,
        source: HistorySource,
        job: Option<Job>,
    ) -> Result<Resend, Fault> {
        let (settings, encoder) = (self.replay_settings(request), || self.new_encoder(REPLAYED));
        let Some(job) = job else {
            let ports = (Paced::new(source, request.rate, encoder()), NoStore, encoder());
            return self.prepare_resend(ports, &request.target, settings);
        };
        let counter = job.counter.clone();
        let ports = (Paced::new(Resumable::new(source), request.rate, encoder()), job, encoder());
        let resend = self.prepare_resend(ports, &request.target, settings)?;
        counter.get_or_init(|| resend.counter.clone());
        Ok(resend)
    }

    fn replay_settings(&self, request: &ReplayRequest) -> Settings {
        let mut settings = self.settings.clone();
        if matches!(request.target, Target::Queue(_)) {
            settings.on_unroutable = OnUnroutable::Warn;
        }
        // This limits the read-ahead too, which would be sent all at once after an outage.
        if let Some(rate) = request.rate.and_then(|rate| NonZeroUsize::try_from(rate).ok()) {
            settings.max_in_flight = settings.max_in_flight.min(rate);
        }
        settings
    }
}

/// A script must not take a replay that left something out for a whole one.
pub(super) fn omissions(counts: Counts, target: &Target, records: RecordKind) -> Option<Fault> {
    let noun = records.noun();
    let count =
        |number: u64, noun: &str| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
    Some(if counts.poison > 0 {
        Fault::fatal(format!("passed over {}", count(counts.poison, &format!("poison {noun}"))))
            .with_fix(format!(
                "the log names each {noun} that cannot be published, and why; a replay does not \
                 put them in the quarantine"
            ))
    } else if counts.published == 0 && counts.unroutable == 0 && records == RecordKind::Outbox {
        Fault::fatal("nothing was published: no stored document matches").with_fix(
            "check --since and --until, and give --stream as the header aggregateId shows it",
        )
    } else if counts.published == 0 && counts.unroutable == 0 {
        Fault::fatal("nothing was published: no commit that matches has any events")
            .with_fix("to send commits that have no events, set publish = \"commits\"")
    } else if counts.unroutable == 0 {
        return None;
    } else if matches!(target, Target::Queue(_)) {
        Fault::fatal("the queue was deleted during the replay")
            .with_fix("create the queue again, and repeat the replay")
    } else {
        let cause = match counts.published {
            0 => "no message reached a queue".to_owned(),
            _ => format!("{} reached no queue", count(counts.unroutable, "message")),
        };
        Fault::fatal(cause).with_fix("bind a queue to the exchange, or pass --to-queue")
    })
}
