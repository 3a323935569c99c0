//! What a subscription tells a health probe, and the log lines for its changes.

use crate::Error;

#[derive(Default)]
pub(super) struct Status {
    pub(super) outage: Option<Error>,
    pub(super) stall: Option<Error>,
    pub(super) is_standby: bool,
    pub(super) resumptions: u64,
}

impl Status {
    pub(super) fn problem(&self) -> Option<Error> {
        self.outage.as_ref().or(self.stall.as_ref()).cloned()
    }

    /// A loss is shown until the next check, so that a health probe can see it.
    pub(super) fn set_outage(&mut self, queue: &str, outage: Option<Error>) {
        match (&self.outage, &outage) {
            (_, Some(error)) => {
                tracing::warn!(
                    queue,
                    %error,
                    fix = error.fix(),
                    "the subscription has an outage; it recovers by itself once the cause is \
                     gone"
                )
            }
            (Some(_), None) => {
                tracing::info!(queue, "the subscription has recovered");
                self.resumptions += 1;
            }
            (None, None) => {}
        }
        self.outage = outage;
    }

    pub(super) fn set_stall(&mut self, queue: &str, stall: Option<Error>) {
        match (&self.stall, &stall) {
            (None, Some(error)) => tracing::error!(queue, fix = error.fix(), "{error}"),
            (Some(_), None) => tracing::info!(queue, "the subscription is no longer stalled"),
            _ => {}
        }
        self.stall = stall;
    }
}
