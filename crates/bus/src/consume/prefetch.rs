//! Keeps the bytes of a subscription's unacked messages under a limit.
//!
//! RabbitMQ limits only their number, and cannot change that for a running consumer. So the
//! deliveries from the first one that does not fit are dropped unacked, and the subscription
//! connects again with a lower number. The broker then returns them to their places in the queue.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use amqprs::channel::ConsumerMessage;
use dispatcher_amqp_link::{Delivery, header_frame_size};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::lock;

/// With fewer, a message that is retried in place would keep every other key out.
const FEWEST: u16 = 2;
/// How long sizes are watched before the number rises. It doubles each time that the number does
/// rise, so that sizes which come and go cost few connections.
const FIRST_PERIOD: Duration = Duration::from_secs(3);
const LONGEST_PERIOD: Duration = Duration::from_secs(600);

pub(super) struct Prefetch {
    most: u16,
    byte_limit: usize,
    state: Mutex<State>,
}

struct State {
    /// The number for the next connection.
    count: u16,
    bytes: usize,
    period: Duration,
    period_began: Instant,
    /// Of this period's deliveries.
    largest: usize,
    deliveries: usize,
}

/// A delivery's part of the limit.
pub(super) struct Reservation {
    prefetch: Arc<Prefetch>,
    bytes: usize,
}

/// The number of messages that the prefetch allows bounds it.
pub(super) type Receiver = mpsc::Receiver<(Delivery, Reservation)>;

/// The prefetch of one connection.
#[derive(Clone)]
pub(super) struct Window {
    prefetch: Arc<Prefetch>,
    pub(super) count: u16,
    /// Ends the connection's session, so that the next one can have another number.
    ending: CancellationToken,
}

impl Prefetch {
    pub(super) fn new(most: u16, byte_limit: usize) -> Arc<Self> {
        let (period, period_began) = (FIRST_PERIOD, Instant::now());
        let state =
            State { count: most, bytes: 0, period, period_began, largest: 0, deliveries: 0 };
        Arc::new(Self { most, byte_limit, state: Mutex::new(state) })
    }

    pub(super) fn window(self: &Arc<Self>, ending: CancellationToken) -> Window {
        Window { prefetch: self.clone(), count: self.count(), ending }
    }

    pub(super) fn count(&self) -> u16 {
        lock(&self.state).count
    }

    /// How many messages of this size fill half of the limit, which leaves room for sizes to vary.
    fn count_for(&self, size: usize) -> u16 {
        u16::try_from(self.byte_limit / 2 / size.max(1)).unwrap_or(u16::MAX)
    }
}

impl Window {
    /// Takes deliveries from amqprs, whose own buffer has no limit, as soon as they arrive.
    pub(super) fn meter(&self, mut messages: mpsc::UnboundedReceiver<ConsumerMessage>) -> Receiver {
        let (window, (sender, receiver)) = (self.clone(), mpsc::channel(self.count.into()));
        let forward = async move {
            loop {
                let delivery = Delivery::new(tokio::select! {
                    biased;
                    () = sender.closed() => return None::<()>,
                    message = messages.recv() => message?,
                })?;
                let size = delivery.body.len() + header_frame_size(&delivery.properties);
                sender.send((delivery, window.reserve(size)?)).await.ok()?;
            }
        };
        tokio::spawn(self.ending.clone().run_until_cancelled_owned(forward));
        receiver
    }

    /// Ends the session if the last period's messages were small enough for a far higher number.
    pub(super) fn grow_if_due(&self) {
        let (prefetch, count) = (&self.prefetch, self.count);
        let mut state = lock(&prefetch.state);
        if state.period_began.elapsed() < state.period || state.deliveries < count.into() {
            return;
        }
        let size = state.largest.max(state.bytes / usize::from(count));
        let wanted = prefetch.count_for(size).min(prefetch.most);
        (state.period_began, state.largest, state.deliveries) = (Instant::now(), 0, 0);
        if wanted > count && wanted >= count.saturating_mul(4).min(prefetch.most) {
            (state.count, state.period) = (wanted, (state.period * 2).min(LONGEST_PERIOD));
            self.ending.cancel();
        }
    }

    fn reserve(&self, bytes: usize) -> Option<Reservation> {
        let prefetch = &self.prefetch;
        let mut state = lock(&prefetch.state);
        state.largest = state.largest.max(bytes);
        if state.bytes + bytes > prefetch.byte_limit && self.count > FEWEST {
            state.count = prefetch.count_for(state.largest).min(self.count / 2).max(FEWEST);
            state.period_began = Instant::now();
            self.ending.cancel();
            return None;
        }
        state.bytes += bytes;
        state.deliveries += 1;
        Some(Reservation { prefetch: prefetch.clone(), bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.prefetch.state).bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_number_falls_at_the_limit_and_rises_once_messages_are_small() {
        let prefetch = Prefetch::new(500, 10_000);
        let window = prefetch.window(CancellationToken::new());
        let fitting = Vec::from_iter(std::iter::from_fn(|| window.reserve(1000)));
        assert_eq!((fitting.len(), prefetch.count(), window.ending.is_cancelled()), (10, 5, true));
        drop(fitting);

        let window = prefetch.window(CancellationToken::new());
        for (size, count) in [(1000, 5), (400, 5), (10, 500)] {
            (0..5).for_each(|_| drop(window.reserve(size).unwrap()));
            tokio::time::advance(FIRST_PERIOD).await;
            window.grow_if_due();
            assert_eq!((prefetch.count(), window.ending.is_cancelled()), (count, count == 500));
        }
    }

    #[test]
    fn a_message_over_the_limit_is_taken_by_the_next_connection() {
        let prefetch = Prefetch::new(500, 10);
        assert!(prefetch.window(CancellationToken::new()).reserve(11).is_none());
        assert!(prefetch.window(CancellationToken::new()).reserve(11).is_some());
    }
}
