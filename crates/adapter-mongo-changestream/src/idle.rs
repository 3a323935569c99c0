//! Lets a stream that has nothing to read wait on its link's shared stream, with its own cursor closed.

use std::time::Duration;

use dispatcher_core::{ClusterTime, Point, Position};
use dispatcher_mongo_link::{Cursor, MongoLink, Scope, Writes};

/// How long the cursor stays open after its last change. Opening it again costs two calls.
const WAIT_WITH_CURSOR: Duration = Duration::from_secs(1);
/// A feed reports a read of 5 s as lag.
const WAIT_WITHOUT_CURSOR: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(crate) struct Idle {
    link: MongoLink,
    scope: Scope,
    /// The run of the shared stream during which the server last accepted this stream's position.
    generation: Option<u64>,
    /// Whether the last read may have reached the end of the changes.
    is_idle: bool,
    has_closed_cursor: bool,
}

impl Idle {
    pub(crate) fn new(link: &MongoLink, scope: Scope) -> Self {
        Self {
            link: link.clone(),
            scope,
            generation: None,
            is_idle: false,
            has_closed_cursor: false,
        }
    }

    /// Records a call that succeeded. `generation` was read before it.
    pub(crate) fn record(&mut self, generation: Option<u64>, found_nothing: bool) {
        (self.generation, self.is_idle, self.has_closed_cursor) =
            (generation, found_nothing, false);
    }

    /// Waits for a write, and moves `position` over the time that had none. It says whether the
    /// stream is still idle.
    pub(crate) async fn wait(&mut self, cursor: &mut Cursor, position: &mut Position) -> bool {
        let Some(generation) = self.generation.filter(|_| self.is_idle) else { return false };
        let limit = if cursor.is_open() { WAIT_WITH_CURSOR } else { WAIT_WITHOUT_CURSOR };
        match self.link.wait_for_write(&self.scope, generation, position.time, limit).await {
            Writes::NoneBefore(time) => {
                cursor.close();
                self.has_closed_cursor = true;
                skip_to(position, time);
                return true;
            }
            Writes::From(time) if self.has_closed_cursor => skip_to(position, time),
            Writes::From(_) => {}
            // Its own cursor may have a long gap to search, which the shared stream will go on with.
            Writes::Unknown => {
                cursor.close();
                self.has_closed_cursor = true;
            }
        }
        self.is_idle = false;
        false
    }

    /// Whether the position has to be verified again. Neither cursor would have noticed a restore.
    pub(crate) fn was_interrupted(&self) -> bool {
        self.has_closed_cursor && self.generation != self.link.watcher_generation()
    }
}

fn skip_to(position: &mut Position, time: ClusterTime) {
    if time > position.time {
        (position.time, position.point, position.type_bits) = (time, Point::Before, None);
    }
}
