//! Runs several feeds together.

use std::collections::HashMap;

use dispatcher_core::Fault;
use dispatcher_runtime::{Budget, Handle};
use tokio::task::{Id, JoinSet};

use crate::feeds::Feeds;

/// Feeds that run as tasks of the current Tokio runtime. Dropping this ends them at once: nothing
/// is lost, but some messages are sent again at the next start.
#[derive(Debug)]
#[must_use = "the feeds end when this is dropped"]
pub struct Running {
    tasks: JoinSet<Result<(), Fault>>,
    names: HashMap<Id, String>,
    handles: Vec<(String, Handle)>,
}

impl Feeds {
    /// Starts every feed. Call it within a Tokio runtime.
    pub fn start(&self) -> Result<Running, Fault> {
        let budget = Budget::new(self.limits.max_in_flight_bytes.0.get());
        let mut running =
            Running { tasks: JoinSet::new(), names: HashMap::new(), handles: Vec::new() };
        for feed in &self.feeds {
            let dispatcher = feed.dispatcher()?.budget(budget.clone());
            running.handles.push((feed.name.clone(), dispatcher.handle()));
            running.names.insert(running.tasks.spawn(dispatcher.run()).id(), feed.name.clone());
        }
        Ok(running)
    }
}

impl Running {
    /// Each feed's name and handle.
    pub fn handles(&self) -> &[(String, Handle)] {
        &self.handles
    }

    /// Waits until every feed has ended, and stops them cleanly once `stop` completes. A feed that
    /// halts leaves the others running.
    ///
    /// # Errors
    ///
    /// The fault of the last feed that halted. Once `stop` has completed, earlier halts are not
    /// returned, since the log has reported them.
    pub async fn run_until(mut self, stop: impl Future) -> Result<(), Fault> {
        let mut stop = std::pin::pin!(stop);
        let stop_all = || self.handles.iter().for_each(|(_, handle)| handle.stop());
        let (mut is_stopping, mut last_halt, mut crashed) = (false, None, None);
        loop {
            tokio::select! {
                _ = &mut stop, if !is_stopping => {
                    stop_all();
                    (is_stopping, last_halt) = (true, None);
                }
                ended = self.tasks.join_next_with_id() => match ended {
                    Some(Ok((_, Ok(())))) => {}
                    Some(Ok((id, Err(fault)))) => {
                        last_halt = Some(fault.with_context(format!("feed {:?}", self.names[&id])));
                    }
                    // This is a bug. Only a restart fixes it, and the lease makes that safe.
                    Some(Err(crash)) => {
                        let name = &self.names[&crash.id()];
                        let fault = Fault::fatal(format!("feed {name:?} crashed: {crash}"));
                        let fix = "restart the program, and please report this bug";
                        crashed = Some(fault.with_fix(fix));
                        stop_all();
                    }
                    None => return crashed.or(last_halt).map_or(Ok(()), Err),
                },
            }
        }
    }
}
