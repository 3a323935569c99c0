//! A subscription's metrics, which go to the program's recorder of the crate `metrics`.

use metrics::{Counter, Histogram, Unit, counter, describe_counter, describe_histogram, histogram};

use crate::{Route, Topology};

const HANDLED: &str = "dispatcher_bus_handled_total";
const RETRIED: &str = "dispatcher_bus_retried_total";
const FAILED: &str = "dispatcher_bus_failed_total";
const HANDLER_TIME: &str = "dispatcher_bus_handler_duration_seconds";

/// The series are registered once, so that they start at zero and a message costs no lookup.
#[derive(Clone)]
pub(super) struct Metrics {
    pub(super) handled: Counter,
    pub(super) retried: Counter,
    pub(super) failed: Counter,
    pub(super) handler_time: Histogram,
}

impl Metrics {
    pub(super) fn register(route: &Route, topology: &Topology, queue: &str) -> Self {
        // A listener's queue has a random name, which would make new series at every start.
        Self::labelled(if topology.is_private() { route.full_name() } else { queue.to_owned() })
    }

    pub(super) fn labelled(queue: String) -> Self {
        describe_counter!(HANDLED, "Messages that were handled successfully");
        describe_counter!(RETRIED, "Failed attempts that are followed by another attempt");
        describe_counter!(FAILED, "Messages that failed and will not be retried");
        describe_histogram!(HANDLER_TIME, Unit::Seconds, "The time of one attempt at a message");
        let labels = [("queue", queue)];
        Self {
            handled: counter!(HANDLED, &labels),
            retried: counter!(RETRIED, &labels),
            failed: counter!(FAILED, &labels),
            handler_time: histogram!(HANDLER_TIME, &labels),
        }
    }
}
