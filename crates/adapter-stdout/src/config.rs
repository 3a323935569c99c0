//! The config of `publisher = "stdout"`.

use dispatcher_config::{PublisherConfig, Section, Target};
use dispatcher_core::Fault;

use crate::StdoutPublisher;

/// Standard output has no keys, and nothing to check.
#[derive(Clone, Debug)]
pub struct StdoutConfig;

impl PublisherConfig for StdoutConfig {
    type Publisher = StdoutPublisher;

    const USES_STDOUT: bool = true;

    fn read(_: &Section, _: Option<&Self>) -> Result<Self, Fault> {
        Ok(Self)
    }

    fn destination(&self) -> &str {
        "stdout"
    }

    fn build(&self, feed: &str, target: &Target) -> Result<StdoutPublisher, Fault> {
        match target {
            Target::Feed => Ok(StdoutPublisher::new().feed(feed)),
            _ => Err(Fault::config(format!(
                "the feed {feed:?} has no broker, since it writes to standard output"
            ))
            .with_fix("leave out --to-exchange and --to-queue")),
        }
    }
}
