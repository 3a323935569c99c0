//! The delivery rules of one feed, as a state machine: facts go in, and actions come out.
//!
//! `dispatcher-runtime` drives it on Tokio, and the tests drive it in a simulation. A driver makes
//! each call that an [`Action`] asks for, and reports the answer as a [`Fact`].
//!
//! ```
//! use std::time::Duration;
//! use dispatcher_core::machine::{Action, Fact, Machine, StoreReply, StoreRequest};
//! use dispatcher_core::{Ownership, Settings};
//!
//! let mut machine = Machine::new(Settings::default(), 1);
//! let Some(Action::Store(call, StoreRequest::Acquire(_))) = machine.poll_action() else { panic!() };
//!
//! let answer = Ok(StoreReply::Acquired(Ownership::Sole));
//! machine.handle(Fact::Store(call, answer), Duration::from_millis(3));
//! assert!(matches!(machine.poll_action(), Some(Action::Store(_, StoreRequest::Load))));
//! ```

mod appending;
mod checkpoint;
mod cleanup;
mod deletions;
mod delivery;
mod health;
mod idle;
mod link;
mod memory;
mod ownership;
mod protocol;
mod reader;
mod retry;
mod scheduler;
mod sequence;
mod stall;
mod state;
mod step;
mod turn;
mod unroutable;

pub use self::protocol::{
    Action, Allowance, Call, Fact, Item, Publish, Receiver, SourceReply, SourceRequest, StoreReply,
    StoreRequest,
};
pub use self::state::Machine;
