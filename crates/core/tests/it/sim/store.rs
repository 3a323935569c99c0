//! A store with leases, as the port's contract describes it.

use std::collections::BTreeSet;
use std::time::Duration;

use dispatcher_core::machine::{StoreReply, StoreRequest};
use dispatcher_core::{Fault, Ownership, ResumeState};

use super::dice::{Dice, Mishap};

#[derive(Default)]
pub(crate) struct Store {
    /// A plain store has no leases, and serves one instance.
    pub(crate) plain: bool,
    pub(crate) state: Option<ResumeState>,
    pub(crate) quarantined: BTreeSet<usize>,
    pub(crate) saves: usize,
    /// The last halt that was recorded.
    pub(crate) halt: Option<Fault>,
    /// Added to each request and each reply.
    pub(crate) delay: Duration,
    /// The process that last acquired the feed.
    pub(crate) owner: Option<usize>,
    epoch: i64,
    expires: Duration,
}

/// Who makes a request, and under which epoch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub(crate) process: usize,
    pub(crate) epoch: i64,
}

impl Store {
    pub(crate) fn is_held_by(&self, process: usize, now: Duration) -> bool {
        self.plain || self.owner == Some(process) && now < self.expires
    }

    /// Replaces the checkpoint, as a restore or a reset does, and ends the owner's epoch.
    pub(crate) fn replace(&mut self, state: Option<ResumeState>) {
        (self.state, self.epoch) = (state, self.epoch + 1);
    }

    pub(crate) fn answer(
        &mut self,
        caller: Caller,
        request: &StoreRequest,
        now: Duration,
        dice: &mut Dice,
    ) -> Result<StoreReply, Fault> {
        let is_deposed = !self.plain && caller.epoch != self.epoch;
        match request {
            StoreRequest::Acquire(_) if self.plain => {
                return Ok(StoreReply::Acquired(Ownership::Sole));
            }
            StoreRequest::Acquire(_)
                if now < self.expires && self.owner != Some(caller.process) =>
            {
                return Ok(StoreReply::Acquired(Ownership::Standby {
                    owner: format!("{:?}", self.owner),
                }));
            }
            StoreRequest::Acquire(ttl) => {
                (self.owner, self.epoch, self.expires) =
                    (Some(caller.process), self.epoch + 1, now + *ttl);
                return Ok(StoreReply::Acquired(Ownership::Leased { epoch: self.epoch }));
            }
            StoreRequest::Load => return Ok(StoreReply::Loaded(self.state.clone().map(Box::new))),
            StoreRequest::Release | StoreRequest::RecordHalt(_) if is_deposed => {}
            StoreRequest::RecordHalt(fault) => self.halt = Some(fault.clone()),
            StoreRequest::Release => self.expires = now,
            StoreRequest::Renew(_) | StoreRequest::Save(_) if is_deposed => {
                dice.fired.insert(Mishap::Deposed);
                return Err(Fault::deposed("another instance owns the feed"));
            }
            StoreRequest::Renew(ttl) => self.expires = now + *ttl,
            StoreRequest::Save(state)
                if self.state.as_ref().is_some_and(|last| last.version >= state.version) =>
            {
                dice.fired.insert(Mishap::StaleSave);
            }
            StoreRequest::Save(state) => {
                self.saves += 1;
                self.state = Some(state.clone());
            }
            StoreRequest::Quarantine(record, _) => {
                dice.fired.insert(Mishap::Quarantine);
                self.quarantined.insert(record.document_id.as_i64().unwrap() as usize);
            }
        }
        Ok(StoreReply::Done)
    }
}
