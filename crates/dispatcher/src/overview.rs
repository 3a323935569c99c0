//! Each feed as its owner last reported it.

use std::collections::HashMap;
use std::time::Duration;

use dispatcher_core::bson::DateTime;
use dispatcher_core::{Fault, Phase, Progress, Report};

use crate::adapters::StoredCheckpoint;
use crate::backlog::between;
use crate::feeds::Feeds;

/// What [`Feeds::overview`] found for one feed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FeedOverview {
    /// The feed's name.
    pub feed: String,
    /// The instance that holds its lease.
    pub owner: Option<String>,
    /// What it is doing. It is `Stopped` if no instance is known to run it.
    pub phase: Phase,
    /// Messages confirmed in a second, while it has an owner.
    pub rate: Option<f64>,
    /// The age of its oldest undelivered work or, with no owner, of its position.
    pub lag: Option<Duration>,
    /// Why it halted, or else its last failure under the present owner.
    pub error: Option<String>,
    /// When that happened.
    pub error_at: Option<DateTime>,
}

impl Feeds {
    /// Each feed's owner, phase, rate, lag and last error, the worst first. Unlike
    /// [`status`](Self::status) it reads only the stored state, so it is cheap enough to repeat.
    pub async fn overview(&self) -> Result<Vec<FeedOverview>, Fault> {
        let known = self.central_summaries().await?;
        let summaries = self.for_each(|feed| async {
            match known.get(&feed.id()) {
                Some(summary) => Ok(summary.clone()),
                None => feed.new_store().summary().await,
            }
        });
        let summaries = summaries.await.into_iter().map(|(feed, summary)| (&feed.name, summary));
        let refused = self.refused.iter().map(|(name, fault)| (name, Err(fault.clone())));
        let mut all =
            Vec::from_iter(summaries.chain(refused).map(|(name, it)| FeedOverview::new(name, it)));
        all.sort_by_key(|it| {
            let rank = Phase::WORST_FIRST.iter().position(|phase| *phase == it.phase);
            (rank, std::cmp::Reverse((it.lag, it.error_at, it.rate.map(f64::to_bits))))
        });
        Ok(all)
    }

    async fn central_summaries(&self) -> Result<HashMap<String, StoredCheckpoint>, Fault> {
        #[cfg(feature = "store-mongo")]
        if let Some(state) = &self.context.state {
            let summaries = state.summaries().await?.into_iter();
            return Ok(summaries.map(|(id, summary)| (id, summary.into())).collect());
        }
        self.mongo.require_mongodb().await.map(|()| HashMap::new())
    }
}

impl FeedOverview {
    fn new(name: &str, summary: Result<StoredCheckpoint, Fault>) -> Self {
        let mut overview = Self { feed: name.to_owned(), phase: Phase::Stopped, ..Self::default() };
        let (saved, state) = match summary.and_then(|saved| Ok((saved.state.clone()?, saved))) {
            Ok((state, saved)) => (saved, state),
            Err(fault) => {
                let is_halt = fault.class() != dispatcher_core::FaultClass::Transient;
                overview.phase = if is_halt { Phase::Halted } else { Phase::Stopped };
                return Self { error: Some(fault.message().to_owned()), ..overview };
            }
        };
        let progress = state.map(|state| state.progress);
        if saved.owner.is_some() {
            let has_report = saved.report.is_some();
            let Report { phase, rate, lag_seconds, error, error_at, .. } =
                saved.report.unwrap_or(Report::IDLE);
            let phase = match progress {
                None if !has_report => Phase::Connecting,
                Some(Progress::Replay(_)) if !has_report => Phase::Replaying,
                _ => phase,
            };
            let (rate, lag) = (Some(rate), Some(Duration::from_secs(lag_seconds.into())));
            return Self { owner: saved.owner, phase, rate, lag, error, error_at, ..overview };
        }
        overview.lag = progress.and_then(|it| it.time()).map(|time| between(time, saved.now));
        if let Some(halt) = saved.halt {
            (overview.phase, overview.error, overview.error_at) =
                (Phase::Halted, Some(halt.reason), Some(halt.at));
        }
        if saved.is_paused {
            overview.phase = Phase::Paused;
        }
        overview
    }
}
