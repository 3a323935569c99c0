//! Finds a place in the change stream at which documents can be read.
//!
//! At such a place every change up to some time has been given, and no later one. Documents that
//! are read as of that time are then neither older nor newer than the changes around them. A
//! position alone is not enough, since the changes of a transaction share one time.

use dispatcher_core::{ClusterTime, Entry, Position};

use crate::token;

#[derive(Debug, PartialEq)]
pub(in crate::changes) struct Gap {
    /// How many of the entries come before it.
    pub(in crate::changes) index: usize,
    pub(in crate::changes) time: ClusterTime,
}

/// The last gap in `entries`. `previous` is the entry before them, if that was a position.
/// `is_exhausted` says that the stream has no more changes of the last position's time.
pub(in crate::changes) fn find_gap(
    previous: Option<&Position>,
    entries: &[Entry],
    is_exhausted: bool,
) -> Option<Gap> {
    let position_before = |index: usize| match index.checked_sub(1).map(|last| &entries[last]) {
        None => previous,
        Some(Entry::Position(position)) => Some(position),
        Some(_) => None,
    };
    let last = position_before(entries.len())?;
    let follows_change = |position: &Position| {
        position.time == last.time && position.as_token().is_some_and(token::is_of_event)
    };
    if is_exhausted && follows_change(last) {
        return Some(Gap { index: entries.len(), time: last.time });
    }
    let index = (0..=entries.len())
        .rfind(|index| position_before(*index).is_some_and(|it| !follows_change(it)))?;
    // An event that came in fragments has no position of its own.
    let is_earlier = |entry: &Entry| {
        matches!(entry, Entry::Document(event)
            if event.get_timestamp("clusterTime").ok() != Some(last.time.into()))
    };
    (!entries[index..].iter().any(is_earlier)).then_some(Gap { index, time: last.time.previous() })
}

#[cfg(test)]
mod tests {
    use bson::{Timestamp, rawdoc};
    use dispatcher_core::Point;

    use super::*;

    fn time(increment: u32) -> ClusterTime {
        ClusterTime { seconds: 1, increment }
    }

    fn position(at: u32, kind: &str) -> Position {
        Position::new(
            time(at),
            Point::Token { data: format!("8200000001{at:08X}2B04{kind}29").into() },
        )
    }

    fn changes(times: &[u32]) -> Vec<Entry> {
        let change = |&at| {
            let event = rawdoc! { "clusterTime": Timestamp::from(time(at)) };
            [Entry::Document(event), Entry::Position(position(at, "2C0100"))]
        };
        times.iter().flat_map(change).collect()
    }

    fn gap(index: usize, at: u32) -> Option<Gap> {
        Some(Gap { index, time: time(at) })
    }

    #[test]
    fn the_changes_of_one_time_are_never_divided() {
        let after_change = position(5, "2C0100");
        assert_eq!(find_gap(Some(&after_change), &changes(&[5, 6, 9, 9]), false), gap(4, 8));
        assert_eq!(find_gap(Some(&after_change), &changes(&[9, 9]), false), gap(0, 8));
        assert_eq!(find_gap(Some(&after_change), &changes(&[5]), false), None);
        assert_eq!(find_gap(Some(&after_change), &[], false), None);
        assert_eq!(find_gap(Some(&after_change), &[], true), gap(0, 5));
    }

    #[test]
    fn an_idle_position_comes_before_the_changes_of_its_time() {
        let idle = position(5, "29");
        assert_eq!(find_gap(Some(&idle), &[], true), gap(0, 4));
        assert_eq!(find_gap(Some(&idle), &changes(&[5]), false), gap(0, 4));
    }

    #[test]
    fn a_change_without_a_position_is_never_put_after_a_later_read() {
        let (idle, mut entries) = (position(5, "29"), changes(&[6, 9]));
        entries.remove(1);
        assert_eq!(find_gap(Some(&idle), &entries, false), None);
        assert_eq!(find_gap(Some(&idle), &entries[..1], true), None);
        assert_eq!(find_gap(None, &[], true), None);
    }
}
