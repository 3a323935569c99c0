//! What a resume token says. It is hex of: a time, a version, a kind, an index in its transaction,
//! whether it is an invalidation, and for an event the collection's UUID.

use bson::RawDocument;
use dispatcher_core::uuid::Uuid;
use dispatcher_core::{ClusterTime, CollectionId, Point, Position};

/// "Not an invalidation", and then the head of a binary of 16 bytes and subtype 4.
const BEFORE_UUID: &str = "6E5A1004";
const TIME_DIGITS: usize = 18;
/// The byte that stands for the number 0. Two above it, a number has one byte.
const ZERO: usize = 0x29;

/// Moves `position` to the token. Where its time cannot be read, the earlier one errs towards a
/// longer replay.
pub(crate) fn advance(position: &mut Position, token: &RawDocument) -> bson::error::Result<()> {
    let data = token.get_str("_data")?;
    position.time = ClusterTime::of_resume_token(data).unwrap_or(position.time);
    position.point = Point::Token { data: data.into() };
    position.type_bits = token.get_binary("_typeBits").ok().map(|bits| bits.bytes.into());
    Ok(())
}

/// The collection of an event. Unlike `listCollections`, this needs no privilege.
pub(crate) fn collection_id(data: &str) -> CollectionId {
    let rest = data.get(TIME_DIGITS..).and_then(|rest| rest.split_once(BEFORE_UUID));
    let uuid = rest.and_then(|(_, rest)| Uuid::try_parse(rest.get(..32)?).ok());
    uuid.map_or(CollectionId::Unknown, |uuid| CollectionId::Known { uuid })
}

/// Whether the token is an event's. Any other comes before all the events of its time.
pub(crate) fn is_of_event(data: &str) -> bool {
    numbers(data).nth(1) != Some(0)
}

/// The event's place among those of its oplog entry.
pub(crate) fn transaction_index(data: &str) -> Option<u32> {
    numbers(data).nth(2)?.try_into().ok()
}

/// The version, the kind and the index. Each has a byte for its length, and is doubled.
fn numbers(data: &str) -> impl Iterator<Item = u64> {
    let mut rest = data.get(TIME_DIGITS..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (head, tail) = rest.split_at_checked(2)?;
        let bytes = match usize::from_str_radix(head, 16).ok()? {
            ZERO => 0,
            head => head.checked_sub(ZERO + 1)?,
        };
        let digits;
        (digits, rest) = tail.split_at_checked(2 * bytes)?;
        if bytes == 0 { Some(0) } else { Some(u64::from_str_radix(digits, 16).ok()? >> 1) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_and_the_index_are_read_from_tokens_of_each_version() {
        let token = |rest| format!("826B38C07B0000000C{rest}6E");
        assert!(!is_of_event(&token("2B042929")) && is_of_event(&token("2B042C010029")));
        for (rest, index) in [("2B042C010029", 0), ("2B022C01002B04", 2), ("292C01002C07D0", 1000)]
        {
            assert_eq!(transaction_index(&token(rest)), Some(index));
        }
    }
}
