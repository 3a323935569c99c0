//! What an adapter implements so that a config can choose it, and what its checks report.

use dispatcher_core::{Fault, Publisher, Settings};
use serde::Serialize;

use crate::layers::Layers;
use crate::section::Section;

/// A publisher's config for one feed, with its checks. `dispatcher-adapter-stdout` has the
/// smallest example.
pub trait PublisherConfig: Clone {
    /// What it builds.
    type Publisher: Publisher;

    /// Whether messages go to standard output, where a command's report must then not go.
    const USES_STDOUT: bool = false;

    /// Declares its keys: those of `feed`, and any tables of its own.
    fn declare(layers: Layers) -> Layers {
        layers
    }

    /// Reads a feed's keys. `earlier` is another feed's config, to share what is the same for all.
    fn read(feed: &Section, earlier: Option<&Self>) -> Result<Self, Fault>;

    /// Names where the feed publishes. A checkpoint that was saved with another name is refused.
    fn destination(&self) -> &str;

    /// The config for a command that publishes beside the feed, such as `replay`.
    #[must_use]
    fn for_resending(&self) -> Self {
        self.clone()
    }

    /// Makes the publisher for the feed of this name. It opens no connection.
    fn build(&self, feed: &str, target: &Target) -> Result<Self::Publisher, Fault>;

    /// Tests the server that this publisher's feeds share. It is called once for all of them.
    fn check_server(
        &self,
        publisher: Self::Publisher,
    ) -> impl Future<Output = Option<Finding>> + Send {
        drop(publisher);
        std::future::ready(None)
    }

    /// Tests what one feed needs, and changes nothing.
    fn check_feed(
        &self,
        publisher: Self::Publisher,
        settings: &Settings,
    ) -> impl Future<Output = Option<Finding>> + Send {
        drop((publisher, settings));
        std::future::ready(None)
    }

    /// Fails if publishing to `target` is not possible now. Commands such as `replay` call this
    /// first, since a running feed would wait and retry for ever.
    fn check_target(
        &self,
        publisher: Self::Publisher,
        target: &Target,
    ) -> impl Future<Output = Result<(), Fault>> + Send {
        drop((publisher, target));
        std::future::ready(Ok(()))
    }
}

/// Where to publish.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Target {
    /// The feed's own destination.
    #[default]
    Feed,
    /// An exchange that must exist.
    Exchange(String),
    /// A queue that must exist.
    Queue(String),
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The feed that it is about, unless it is about all.
    pub feed: Option<String>,
    /// What was checked, such as `exchange`.
    pub check: &'static str,
    /// How it went.
    pub result: Verdict,
    /// What was found.
    pub detail: String,
    /// What the operator should do.
    pub fix: Option<String>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It passed.
    Ok,
    /// It could not be tested, and running does not depend on it.
    Skip,
    /// The feed or the service runs, perhaps not as it was meant to.
    Warn,
    /// The feed or the service would not run.
    Fail,
}

impl Finding {
    /// A finding with no fix.
    pub fn new(result: Verdict, check: &'static str, detail: impl Into<String>) -> Self {
        Self { feed: None, check, result, detail: detail.into(), fix: None }
    }

    /// A finding with the fault's cause and fix.
    pub fn of_fault(result: Verdict, check: &'static str, fault: &Fault) -> Self {
        Self { fix: fault.fix().map(str::to_owned), ..Self::new(result, check, fault.message()) }
    }

    /// One finding that lists each of `parts`, and has the verdict of the worst. If any part has
    /// failed, only the fixes of the failed parts are kept.
    pub fn join(check: &'static str, parts: &[Self]) -> Self {
        let has = |verdict: &Verdict| parts.iter().any(|part| part.result == *verdict);
        let worst = [Verdict::Fail, Verdict::Warn, Verdict::Skip].into_iter().find(has);
        let worst = worst.unwrap_or(Verdict::Ok);
        let details: Vec<_> = parts.iter().map(|part| &*part.detail).collect();
        let mut fixes: Vec<_> = parts
            .iter()
            .filter(|part| worst != Verdict::Fail || part.result == Verdict::Fail)
            .filter_map(|part| part.fix.as_deref())
            .collect();
        fixes.dedup();
        let finding = Self::new(worst, check, details.join("; "));
        if fixes.is_empty() { finding } else { finding.with_fix(fixes.join("; ")) }
    }

    /// Adds what the operator should do.
    #[must_use]
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}
