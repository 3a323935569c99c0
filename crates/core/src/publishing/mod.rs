//! The rules of confirmed publishing, for a publisher whose callers each wait for their own message.
//!
//! An [`Outbox`] says when to connect, what to send, and which message a broker has rejected. It
//! does no I/O, and each `now` is the time since any fixed moment.
//!
//! ```
//! use std::time::Duration;
//! use dispatcher_core::publishing::{Action, Loss, Outbox, Resend};
//!
//! let (mut outbox, now) = (Outbox::new(Resend::Always, 7), Duration::ZERO);
//! outbox.connected(now);
//! let id = outbox.push("hello", 5);
//! assert_eq!(outbox.poll(now), Action::Send(id, &"hello"));
//! outbox.sent(id, now);
//!
//! // The connection is lost before the confirm, so the message is sent on the next connection.
//! outbox.disconnected(Loss::Connection, now, |_, _| true);
//! let now = now + Duration::from_secs(1);
//! assert_eq!(outbox.poll(now), Action::Connect);
//! outbox.connected(now);
//! let attempt = outbox.sent(id, now).unwrap();
//! assert_eq!(outbox.confirmed(attempt, now), Some("hello"));
//! ```

mod outbox;
mod timeout;

pub use outbox::{Action, Attempt, Loss, MessageId, Outbox, Resend};
pub(crate) use timeout::ConfirmTimeout;
