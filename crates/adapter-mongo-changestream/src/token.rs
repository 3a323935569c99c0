//! What a resume token says. It is hex of: a time, a version, a kind, an index in its transaction,
//! whether it is an invalidation, and for an event the collection's UUID.

use dispatcher_core::uuid::Uuid;
use dispatcher_core::{ClusterTime, CollectionId, Point, Position};

/// "Not an invalidation", and then the head of a binary of 16 bytes and subtype 4.
const BEFORE_UUID: &str = "6E5A1004";
const TIME_DIGITS: usize = 18;

/// Moves `position` to the token. Where its time cannot be read, the earlier one errs towards a
/// longer replay.
pub(crate) fn advance(position: &mut Position, data: &str) {
    position.time = ClusterTime::of_resume_token(data).unwrap_or(position.time);
    position.point = Point::Token { data: data.into() };
}

/// The collection of an event. Unlike `listCollections`, this needs no privilege.
pub(crate) fn collection_id(data: &str) -> CollectionId {
    let rest = data.get(TIME_DIGITS..).and_then(|rest| rest.split_once(BEFORE_UUID));
    let uuid = rest.and_then(|(_, rest)| Uuid::try_parse(rest.get(..32)?).ok());
    uuid.map_or(CollectionId::Unknown, |uuid| CollectionId::Known { uuid })
}
