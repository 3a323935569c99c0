//! The version of a message: text of a fixed width, which is greater for a later state.

use bson::RawDocument;
use dispatcher_core::ClusterTime;

use crate::token;

/// Orders the messages that share a time and a place in a transaction.
#[derive(Clone, Copy)]
pub(super) enum Rank {
    /// A document that moves to another shard is deleted and inserted, possibly at the same time.
    Delete,
    Change,
    Resync,
    SnapshotStart,
    Read,
    SnapshotEnd,
}

pub(super) fn of_change(event: &RawDocument) -> Option<String> {
    let time = event.get_timestamp("clusterTime").ok()?.into();
    let data = event.get_document("_id").and_then(|token| token.get_str("_data")).ok()?;
    let is_delete = event.get_str("operationType").is_ok_and(|operation| operation == "delete");
    let rank = if is_delete { Rank::Delete } else { Rank::Change };
    Some(text(time, token::transaction_index(data).unwrap_or(0), rank))
}

/// For a message that follows every change up to `time`.
pub(super) fn after(time: ClusterTime, rank: Rank) -> String {
    text(time, u32::MAX, rank)
}

fn text(ClusterTime { seconds, increment }: ClusterTime, index: u32, rank: Rank) -> String {
    format!("{seconds:08x}{increment:08x}{index:08x}{:x}", rank as u8)
}
