//! Where the next connection reads from, and whether the stream still continues from there.
//!
//! Asked for an offset that it does not have, RabbitMQ silently starts at the nearest one. So a
//! connection asks for a message that is known, and checks that this message comes first.

use std::time::{Duration, SystemTime};

use amqprs::FieldValue;

use super::options::Start;
use crate::{Error, ErrorKind, StreamPosition, properties::since_epoch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cursor {
    First,
    Time(SystemTime),
    Known(Known),
}

/// A message that the stream has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Known {
    pub(super) offset: u64,
    digest: Option<u64>,
    pub(super) is_handled: bool,
}

impl Cursor {
    pub(super) fn before(position: StreamPosition) -> Self {
        Self::known(position, false)
    }

    pub(super) fn after(position: StreamPosition) -> Self {
        Self::known(position, true)
    }

    /// The value of the consumer argument `x-stream-offset`.
    pub(super) fn argument(self) -> FieldValue {
        match self {
            Self::First => "first".into(),
            Self::Time(time) => FieldValue::T(since_epoch(time).as_secs()),
            Self::Known(known) => FieldValue::l(known.offset.try_into().unwrap_or(i64::MAX)),
        }
    }

    fn known(StreamPosition { offset, digest }: StreamPosition, is_handled: bool) -> Self {
        Self::Known(Known { offset, digest: Some(digest), is_handled })
    }
}

impl From<Start> for Cursor {
    fn from(start: Start) -> Self {
        match start {
            Start::First => Self::First,
            Start::Time(time) => Self::Time(time),
            Start::After(offset) => Self::Known(Known { offset, digest: None, is_handled: true }),
        }
    }
}

impl Known {
    pub(super) fn is(self, position: StreamPosition) -> bool {
        self.offset == position.offset && self.digest.is_none_or(|it| it == position.digest)
    }

    /// Judges a connection that began with another message, at `delivered`. The stream's oldest
    /// message is at `oldest`.
    pub(super) fn check_other(
        self,
        stream: &str,
        delivered: u64,
        oldest: u64,
    ) -> Result<(), Error> {
        if oldest <= self.offset {
            let offset = self.offset;
            return Err(replaced(format!(
                "the stream {stream:?} does not have the expected message at offset {offset}"
            )));
        }
        if self.is_handled && delivered == self.offset + 1 {
            return Ok(());
        }
        Err(removed(stream, self.offset, oldest))
    }

    pub(super) fn not_delivered(self, stream: &str, limit: Duration) -> Error {
        let offset = self.offset;
        replaced(format!(
            "the stream {stream:?} seems to end before offset {offset}, since it delivered nothing \
             from there in {limit:?}"
        ))
    }
}

pub(super) fn removed(stream: &str, reached: u64, oldest: u64) -> Error {
    let cause = format!(
        "the subscription has reached offset {reached}, but the stream {stream:?} now begins at \
         offset {oldest}: its retention has removed messages that may not have been handled"
    );
    Error::new(ErrorKind::PositionLost, cause).with_fix(
        "raise the stream's retention, and have the missing messages sent again; to go on, \
         remove the saved offset (`Receipts::forget_offset` with the inbox) and start at \
         `Start::First`",
    )
}

fn replaced(cause: String) -> Error {
    let cause = format!("{cause}; it may have been deleted and created again, or restored");
    Error::new(ErrorKind::PositionLost, cause).with_fix(
        "check the broker and the stream's name; to read the stream as it is now, remove the \
         saved offset (`Receipts::forget_offset` with the inbox) and start at `Start::First`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_direct_successor_of_a_handled_and_removed_message_may_come_in_its_place() {
        let check = |is_handled, delivered, oldest| {
            let known = Known { offset: 7, digest: None, is_handled };
            known.check_other("s", delivered, oldest).map_err(|error| error.to_string())
        };
        assert_eq!(check(true, 8, 8), Ok(()));
        assert!(check(false, 8, 8).unwrap_err().contains("retention"));
        assert!(check(true, 9, 9).unwrap_err().contains("retention"));
        assert!(check(true, 8, 0).unwrap_err().contains("created again"));
        assert!(check(true, 7, 7).unwrap_err().contains("created again"));
    }
}
