//! The outbox against a simulated broker.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use dispatcher_core::publishing::{Action, Attempt, Loss, MessageId, Outbox, Resend};

const STEP: Duration = Duration::from_millis(50);

/// Where a message goes, which decides how the broker answers it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Destination {
    Healthy,
    Full,
    Frozen,
    Invalid,
    Forbidden,
    Missing,
}
use Destination::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Confirmed,
    Nacked,
    Failed,
    Cancelled,
}

struct Sim {
    outbox: Outbox<usize>,
    now: Duration,
    /// A message is its index here.
    messages: Vec<(Destination, MessageId)>,
    ends: BTreeMap<usize, End>,
    /// What the broker has yet to read from the present connection.
    unread: VecDeque<(Attempt, usize)>,
    /// The attempts of connections that have ended.
    stale: Vec<Attempt>,
    arrived: Vec<usize>,
    connections: u32,
}

impl Sim {
    fn new(resend: Resend, seed: u64) -> Self {
        let (now, messages, ends, unread, stale, arrived, connections) = Default::default();
        let outbox = Outbox::new(resend, seed);
        Self { outbox, now, messages, ends, unread, stale, arrived, connections }
    }

    fn push(&mut self, destination: Destination, bytes: usize) -> usize {
        let message = self.messages.len();
        self.messages.push((destination, self.outbox.push(message, bytes)));
        message
    }

    fn cancel(&mut self, message: usize) {
        let cancelled = self.outbox.cancel(self.messages[message].1);
        self.end(cancelled, End::Cancelled);
    }

    fn end(&mut self, messages: impl IntoIterator<Item = usize>, end: End) {
        for message in messages {
            assert_eq!(self.ends.insert(message, end), None, "{message} is given back twice");
        }
    }

    fn disconnect(&mut self, loss: Loss) {
        self.stale.extend(self.unread.drain(..).map(|(attempt, _)| attempt));
        let same = |a: &usize, b: &usize| self.messages[*a].0 == self.messages[*b].0;
        let failed = self.outbox.disconnected(loss, self.now, same);
        self.end(failed, End::Failed);
    }

    /// Carries out every action that is due, and then lets the broker read some messages.
    fn step(&mut self, reads: usize) {
        loop {
            match self.outbox.poll(self.now) {
                Action::Connect => {
                    self.connections += 1;
                    self.outbox.connected(self.now);
                }
                Action::Send(id, &message) => {
                    assert!(!self.ends.contains_key(&message), "{message} is sent after its end");
                    self.unread.push_back((self.outbox.sent(id, self.now).unwrap(), message));
                }
                Action::Disconnect => self.disconnect(Loss::Planned),
                Action::Wait(until) => break assert!(until.is_none_or(|until| until > self.now)),
            }
        }
        for _ in 0..reads {
            let Some((attempt, message)) = self.unread.pop_front() else { break };
            match self.messages[message].0 {
                Healthy => {
                    self.arrived.push(message);
                    let confirmed = self.outbox.confirmed(attempt, self.now);
                    self.end(confirmed, End::Confirmed);
                }
                Full => {
                    let nacked = self.outbox.nacked(attempt, self.now);
                    self.end(nacked, End::Nacked);
                }
                Frozen => {}
                Invalid => self.disconnect(Loss::MessageRejected),
                Forbidden => self.disconnect(Loss::DestinationForbidden),
                Missing => self.disconnect(Loss::DestinationMissing),
            }
        }
        self.now += STEP;
    }

    fn run_for(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.step(usize::MAX);
        }
    }
}

#[test]
fn each_message_gets_its_own_answer_once_and_in_order_through_any_faults() {
    for seed in 0..300 {
        let (mut random, mut sim) =
            (fastrand::Rng::with_seed(seed), Sim::new(Resend::Always, seed));
        for _ in 0..300 {
            match random.u8(..40) {
                0 => sim.disconnect(Loss::Connection),
                1 if !sim.messages.is_empty() => sim.cancel(random.usize(..sim.messages.len())),
                2 => drop(sim.push([Full, Invalid, Forbidden, Missing][random.usize(..4)], 1)),
                3 if random.u8(..4) == 0 => drop(sim.push(Frozen, 1)),
                4..12 => drop(sim.push(Healthy, random.usize(..4 << 20))),
                _ => {}
            }
            if let Some(attempt) = sim.stale.pop() {
                assert_eq!(sim.outbox.confirmed(attempt, sim.now), None, "seed {seed}");
            }
            sim.step(random.usize(..3));
        }
        sim.run_for(600);

        for (message, (destination, _)) in sim.messages.iter().enumerate() {
            let expected = match destination {
                Healthy => Some(End::Confirmed),
                Full => Some(End::Nacked),
                Frozen => None,
                Invalid | Forbidden | Missing => Some(End::Failed),
            };
            let end = sim.ends.get(&message).copied();
            assert!(
                end == expected || end == Some(End::Cancelled),
                "seed {seed}: {message} {end:?}"
            );
        }
        let mut seen = BTreeSet::new();
        sim.arrived.retain(|message| seen.insert(*message));
        assert!(sim.arrived.is_sorted(), "seed {seed}");
    }
}

#[test]
fn a_nack_beside_an_unconfirmed_message_holds_up_no_other() {
    for is_cancelled in [false, true] {
        let mut sim = Sim::new(Resend::Always, 0);
        let frozen = sim.push(Frozen, 1);
        sim.push(Full, 1);
        sim.run_for(2);
        if is_cancelled {
            sim.cancel(frozen);
        }
        for _ in 0..10 {
            let healthy = sim.push(Healthy, 1);
            sim.run_for(2);
            assert_eq!(sim.ends.get(&healthy), Some(&End::Confirmed));
        }
        assert_eq!(sim.connections, 2);
    }
}

#[test]
fn a_broker_that_stalls_after_a_rejection_gets_no_other_message_blamed() {
    let mut sim = Sim::new(Resend::Always, 0);
    let (invalid, healthy) = (sim.push(Invalid, 1), sim.push(Healthy, 1));
    sim.step(1);
    while sim.unread.len() < 2 {
        sim.step(0);
    }
    sim.run_for(1);
    assert_eq!(sim.ends, [(invalid, End::Failed), (healthy, End::Confirmed)].into());
}

#[test]
fn cancelled_messages_fill_the_window_only_until_the_connection_is_replaced() {
    let mut sim = Sim::new(Resend::Always, 0);
    let frozen: Vec<_> = (0..2048).map(|_| sim.push(Frozen, 1)).collect();
    let healthy = sim.push(Healthy, 1);
    sim.run_for(1);
    frozen[1..].iter().for_each(|message| sim.cancel(*message));
    sim.run_for(30);
    assert!(!sim.outbox.has_room() && sim.arrived.is_empty());
    sim.cancel(frozen[0]);
    sim.run_for(1);
    assert_eq!((sim.arrived, sim.connections), (vec![healthy], 2));
}

#[test]
fn a_message_that_is_never_confirmed_is_resent_ever_more_slowly() {
    let mut sim = Sim::new(Resend::Always, 0);
    sim.push(Frozen, 1);
    for _ in 0..100 {
        sim.push(Healthy, 1);
        sim.run_for(10);
    }
    // At about 60, 180, 420 and 900 seconds.
    assert_eq!((sim.connections, sim.arrived.len()), (5, 100));
}

#[test]
fn without_resending_a_lost_connection_fails_only_what_was_in_flight() {
    let mut sim = Sim::new(Resend::Never, 0);
    let sent = sim.push(Healthy, 1);
    sim.step(0);
    let waiting = sim.push(Healthy, 1);
    sim.disconnect(Loss::Connection);
    sim.run_for(1);
    assert_eq!(sim.ends, [(sent, End::Failed), (waiting, End::Confirmed)].into());
}

#[test]
fn a_window_that_is_full_of_cancelled_messages_is_given_up_with_its_connection() {
    let (mut outbox, now) = (Outbox::new(Resend::Never, 1), Duration::ZERO);
    outbox.connected(now);
    let frozen = ["first", "second"].map(|message| outbox.push(message, 16 << 20));
    frozen.iter().for_each(|id| assert!(outbox.sent(*id, now).is_some()));
    assert!(!outbox.has_room());

    outbox.cancel(frozen[0]);
    assert!(matches!(outbox.poll(now), Action::Wait(_)), "one caller still waits");
    outbox.cancel(frozen[1]);
    assert_eq!(outbox.poll(now), Action::Disconnect);
    outbox.disconnected(Loss::Planned, now, |_, _| true);
    assert!(outbox.has_room());
}
