//! Settles deliveries on the channel that they came from.

use std::collections::BTreeSet;

use amqprs::channel::{BasicAckArguments, BasicNackArguments, Channel};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Settlement {
    Ack,
    /// This and every earlier delivery that is not yet settled.
    AckAll,
    Requeue,
    Reject,
}

/// Writes settlements as they come, until `finished`. It never waits to fill a batch, but those
/// that are ready together share a frame where they can.
pub(super) async fn write(
    channel: &Channel,
    mut settlements: mpsc::Receiver<(u64, Settlement)>,
    finished: &CancellationToken,
) -> Result<(), amqprs::error::Error> {
    let (mut unsettled, mut batch) = (UnsettledTags::default(), Vec::new());
    loop {
        tokio::select! {
            biased;
            1.. = settlements.recv_many(&mut batch, usize::MAX) => {}
            // `recv_many` also pends when the task has used up its scheduling budget.
            () = finished.cancelled() => if settlements.is_empty() {
                return Ok(());
            },
        }
        unsettled.merge(&mut batch);
        for (tag, settlement) in batch.drain(..) {
            let ack = BasicAckArguments::new(tag, settlement == Settlement::AckAll);
            let nack = BasicNackArguments::new(tag, false, settlement == Settlement::Requeue);
            match settlement {
                Settlement::Ack | Settlement::AckAll => channel.basic_ack(ack).await?,
                Settlement::Requeue | Settlement::Reject => channel.basic_nack(nack).await?,
            }
        }
    }
}

/// Which deliveries are unsettled. A channel numbers them from 1, with no gaps.
#[derive(Default)]
struct UnsettledTags {
    highest: u64,
    /// Those below `highest`.
    open: BTreeSet<u64>,
}

impl UnsettledTags {
    /// Replaces the acks that have nothing unsettled before them with one, which goes last.
    fn merge(&mut self, batch: &mut Vec<(u64, Settlement)>) {
        batch.sort_unstable_by_key(|(tag, _)| *tag);
        for &(tag, _) in &*batch {
            self.open.remove(&tag);
            self.open.extend(self.highest + 1..tag);
            self.highest = self.highest.max(tag);
        }
        let oldest = self.open.first().copied().unwrap_or(u64::MAX);
        let merged = |&(tag, how): &(u64, Settlement)| how == Settlement::Ack && tag < oldest;
        if let Some((last, _)) = batch.iter().copied().rfind(merged) {
            batch.retain(|settlement| !merged(settlement));
            batch.push((last, Settlement::AckAll));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::{Settlement::*, *};

    #[test]
    fn a_slow_delivery_holds_back_no_ack_and_is_not_covered_by_one() {
        let mut unsettled = UnsettledTags::default();
        let mut batch = vec![(2, Ack), (1, Ack), (4, Ack)];
        unsettled.merge(&mut batch);
        assert_eq!(batch, [(4, Ack), (2, AckAll)]);
    }

    #[test]
    fn merged_frames_settle_each_delivery_once_and_as_asked() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut asked: Vec<_> = (1..=40)
                .map(|tag| (tag, [Ack, Ack, Ack, Requeue, Reject][random.usize(..5)]))
                .collect();
            asked.sort_by_cached_key(|(tag, _)| tag + random.u64(..=seed % 40));

            let (mut unsettled, mut broker) = (UnsettledTags::default(), BTreeMap::new());
            for (round, batch) in asked.chunks(random.usize(1..12)).enumerate() {
                let (mut frames, before) = (batch.to_vec(), broker.len());
                unsettled.merge(&mut frames);
                for (tag, how) in frames {
                    assert!(!broker.contains_key(&tag), "seed {seed}: {tag} is settled twice");
                    for tag in if how == AckAll { 1 } else { tag }..=tag {
                        broker.entry(tag).or_insert(if how == AckAll { Ack } else { how });
                    }
                }
                assert_eq!(broker.len(), before + batch.len(), "seed {seed}, batch {round}");
            }
            assert_eq!(broker, asked.into_iter().collect(), "seed {seed}");
            assert!(unsettled.open.is_empty());
        }
    }
}
