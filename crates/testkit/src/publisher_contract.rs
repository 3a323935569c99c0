//! What every [`Publisher`] promises.

use dispatcher_core::{Message, Outcome, Publisher, Tag};
use futures_util::FutureExt;

use crate::{eventually, in_time};

/// Checks the port's contract on a publisher that has not connected, and whose receiver takes
/// everything. `received` gives the bodies that have arrived so far, in order.
pub async fn check_publisher(
    mut publisher: impl Publisher,
    mut received: impl AsyncFnMut() -> Vec<Vec<u8>>,
) {
    const BATCH: u64 = 100;
    let body = |n: u64| format!(r#"{{"n":{n}}}"#).into_bytes();
    let confirmed = |tags: std::ops::Range<u64>| -> Vec<_> {
        tags.map(|n| (Tag(n * 7), Outcome::Confirmed)).collect()
    };

    // The second round shows that a new link starts clean, with tags that do not start at 1.
    for round in 0..2 {
        in_time("connect", publisher.connect()).await.expect("a connection");
        assert!(publisher.outcomes().now_or_never().is_none(), "an outcome of no message");

        let numbers = round * BATCH..(round + 1) * BATCH;
        let mut outcomes = Vec::new();
        for n in numbers.clone() {
            let message = Message::new(format!("m{n}"), body(n));
            in_time("publish", publisher.publish(Tag(n * 7), &message)).await.expect("a publish");
            // A cancelled wait must lose nothing.
            if let Some(early) = publisher.outcomes().now_or_never() {
                outcomes.extend(early.expect("a live link"));
            }
            tokio::task::yield_now().await;
        }
        outcomes.extend(outcomes_of(&mut publisher, BATCH as usize - outcomes.len()).await);
        outcomes.sort_by_key(|(tag, _)| *tag);
        assert_eq!(outcomes, confirmed(numbers), "each message has exactly one outcome");
    }
    in_time("close", publisher.close()).await;

    let expected: Vec<_> = (0..2 * BATCH).map(body).collect();
    let arrived = eventually("every confirmed message", async || {
        Some(received().await).filter(|bodies| bodies.len() >= expected.len())
    });
    assert_eq!(arrived.await, expected, "messages arrive once each, in order");
}

/// Waits for `count` outcomes, and sorts them by tag.
pub async fn outcomes_of(publisher: &mut impl Publisher, count: usize) -> Vec<(Tag, Outcome)> {
    let mut outcomes = Vec::new();
    while outcomes.len() < count {
        let batch = in_time("an outcome", publisher.outcomes()).await.expect("a live link");
        assert!(!batch.is_empty(), "`outcomes` returned none");
        outcomes.extend(batch);
    }
    outcomes.sort_by_key(|(tag, _)| *tag);
    outcomes
}
