//! Keeps two different subscribers of one application from sharing a queue by accident.

use std::{
    any::TypeId,
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use crate::{Error, lock};

/// The subscriptions that are running.
#[derive(Default)]
pub(crate) struct Readers(Mutex<Vec<Weak<Reader>>>);

/// What a subscription expects from its queue. It is listed until it is dropped.
pub(super) struct Reader {
    pub(super) queue: String,
    /// Each handler's message types and code.
    pub(super) handlers: Vec<(String, TypeId)>,
    pub(super) bindings: BTreeSet<String>,
}

impl Readers {
    pub(super) fn add(&self, reader: Reader) -> Result<Arc<Reader>, Error> {
        let mut readers = lock(&self.0);
        readers.retain(|other| other.strong_count() > 0);
        if readers.iter().filter_map(Weak::upgrade).any(|other| other.conflicts_with(&reader)) {
            let queue = reader.queue;
            let cause = format!(
                "another subscriber of this `Broker` already reads \
                 {queue:?} with other handlers or bindings, and each \
                 subscriber would take the other's messages"
            );
            return Err(Error::config(cause).with_fix(
                "give each subscriber its own queue with `route`, or \
                 put all the handlers on one subscriber",
            ));
        }
        let reader = Arc::new(reader);
        readers.push(Arc::downgrade(&reader));
        Ok(reader)
    }
}

impl Reader {
    fn conflicts_with(&self, other: &Self) -> bool {
        let both_bind = !self.bindings.is_empty() && !other.bindings.is_empty();
        self.queue == other.queue
            && (self.handlers != other.handlers || both_bind && self.bindings != other.bindings)
    }
}
