//! Publishing to an append-only log without duplicates.
//!
//! The log drops a message whose id is not above the producer's last, so an id that once meant
//! another message would lose data. These rules prevent that:
//!
//! 1. An id is sent twice only by the owner that still holds its message, after a lost link. That
//!    is the one case in which the sequence is certain to repeat.
//! 2. Each new owner saves a new generation of ids before it connects. Once it has sent a message,
//!    the log drops whatever the previous owner still has in flight.
//! 3. What the previous owner stored beyond the checkpoint is passed over only if the source gives
//!    the very same messages again. Otherwise it is sent again.
//! 4. A last id below a confirmed one means that the log has lost messages, and the feed halts.
//! 5. A last id above every id sent means that another program uses the name, and the feed takes a
//!    new name.

mod comparison;
mod numbering;
mod repeats;
mod sequencer;

pub(super) use self::comparison::Comparison;
pub(super) use self::numbering::{Numbering, Place};
pub(super) use self::repeats::Repeats;
pub(super) use self::sequencer::{Sequencer, Step};
