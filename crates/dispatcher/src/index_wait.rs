//! Lets a discovered feed wait for its indexes, where a configured feed halts.
//!
//! A new database is found within a second, which can be before its application or a restore has
//! created the indexes.

use dispatcher_core::{Entry, Fault, FaultClass, Gap, Position, Replay, Source, Survey};
use dispatcher_mongo_history::LACKS_INDEX;

pub(crate) struct IndexWait<S> {
    pub(crate) source: S,
    pub(crate) waits: bool,
}

impl<S> IndexWait<S> {
    fn classify(&self, fault: Fault) -> Fault {
        let waits = self.waits && fault.summary() == LACKS_INDEX;
        if waits { fault.with_class(FaultClass::Transient) } else { fault }
    }
}

impl<S: Source> Source for IndexWait<S> {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.source.now().await
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        self.source.survey(gap).await.map_err(|fault| self.classify(fault))
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.source.open(from).await
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.source.open_replay(replay).await.map_err(|fault| self.classify(fault))
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        self.source.read(max_bytes).await.map_err(|fault| self.classify(fault))
    }
}
