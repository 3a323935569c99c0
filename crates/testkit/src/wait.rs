//! Waiting on conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// How long a test waits before it gives up. Only a failing test spends it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// What a probe returns: `true`, `Some` and `Ok` end the wait.
pub trait Outcome {
    /// What the wait yields.
    type Value;

    /// Gives the value, or the reason to go on waiting.
    fn settle(self) -> Result<Self::Value, String>;
}

/// Polls `probe` until it succeeds, and panics naming `what` after [`TEST_TIMEOUT`].
pub async fn eventually<O: Outcome>(what: &str, probe: impl AsyncFnMut() -> O) -> O::Value {
    eventually_within(TEST_TIMEOUT, what, probe).await
}

/// Polls `probe` until it succeeds, and panics naming `what` after `limit`.
pub async fn eventually_within<O: Outcome>(
    limit: Duration,
    what: &str,
    mut probe: impl AsyncFnMut() -> O,
) -> O::Value {
    let started = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        let reason = match tokio::time::timeout(limit, probe()).await.map(Outcome::settle) {
            Ok(Ok(value)) => return value,
            Ok(Err(reason)) => reason,
            Err(_) => "the probe hung".to_owned(),
        };
        assert!(started.elapsed() < limit, "waited {limit:?} in vain for {what}: {reason}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Awaits `future`, and panics naming `what` after [`TEST_TIMEOUT`].
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TEST_TIMEOUT, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {TEST_TIMEOUT:?} in vain for {what}"))
}

impl Outcome for bool {
    type Value = ();

    fn settle(self) -> Result<(), String> {
        self.then_some(()).settle()
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;

    fn settle(self) -> Result<T, String> {
        self.ok_or_else(|| "it did not happen".to_owned())
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;

    fn settle(self) -> Result<T, String> {
        self.map_err(|reason| format!("{reason:?}"))
    }
}
