//! The index beside a model of its queues, with every step as `Job` and `HeldReader` take it.

use std::{
    collections::VecDeque,
    time::{Duration, UNIX_EPOCH},
};

use super::*;

const KEYS: u32 = 3;
const MESSAGES: u32 = 60;

/// A number, or `None` for a marker.
type Stored = (Position, Option<u32>);

#[derive(Default)]
struct Model {
    index: HeldKeys,
    clock: u64,
    queue: VecDeque<(u32, Option<Position>)>,
    /// Redriven messages whose copies the held queue has yet to confirm.
    returning: Vec<(u32, Position)>,
    held: VecDeque<Stored>,
    running: VecDeque<(Position, u32)>,
    failed: Vec<(u32, Position)>,
    handled: Vec<u32>,
}

impl Model {
    fn next_position(&mut self, n: u32) -> Position {
        self.clock += 1;
        let now = UNIX_EPOCH + Duration::from_secs(self.clock);
        self.index.next_position(&(n % KEYS).to_string(), now)
    }

    fn hold(&mut self, position: Position, n: u32) {
        self.index.hold(position);
        self.held.push_back((position, Some(n)));
        self.index.confirm(position);
    }

    fn attempt(&mut self, n: u32, position: Option<Position>, fails: bool) {
        if !fails {
            self.handled.push(n);
            return position.into_iter().for_each(|it| self.index.finish(it));
        }
        let position = position.unwrap_or_else(|| self.next_position(n));
        self.failed.push((n, position));
        self.index.fail(position, UNIX_EPOCH);
        self.held.push_back((position, None));
    }

    fn receive(&mut self, fails: bool) {
        match self.queue.pop_front() {
            Some((n, Some(position))) => {
                assert_eq!(self.index.on_redrive(position, true), Redrive::Expected);
                self.returning.push((n, position));
            }
            Some((n, None)) if self.index.is_held(&(n % KEYS).to_string()) => {
                let position = self.next_position(n);
                self.hold(position, n);
            }
            Some((n, None)) => self.attempt(n, None, fails),
            None => {}
        }
    }

    fn read_held(&mut self) {
        let Some((position, n)) = self.held.pop_front() else { return };
        let step = match n {
            Some(_) => self.index.on_message(position),
            None => self.index.on_marker(position),
        };
        match step {
            Step::Run => self.running.push_back((position, n.unwrap())),
            Step::Keep => self.held.push_back((position, n)),
            step => assert_eq!((step, n), (Step::Discard, None)),
        }
    }

    fn run(&mut self, fails: bool) {
        match self.running.pop_front() {
            Some((at, n)) if self.index.is_first(at) => self.attempt(n, Some(at), fails),
            Some((at, n)) => self.hold(at, n),
            None => {}
        }
    }

    /// What is unacked comes again, some of it beside its copy, and in any order.
    fn restart(&mut self, random: &mut fastrand::Rng) {
        self.returning.drain(..).for_each(|(n, at)| self.queue.push_front((n, Some(at))));
        self.held.extend(self.running.drain(..).map(|(position, n)| (position, Some(n))));
        let copies = Vec::from_iter(self.held.iter().copied().filter(|_| random.bool()));
        self.held.extend(copies);
        random.shuffle(self.held.make_contiguous());
        self.index = HeldKeys::default();
        self.held.retain(|&(at, n)| {
            self.index.load(at, n.is_none().then_some(UNIX_EPOCH)) == Step::Keep
        });
    }
}

#[test]
fn each_key_is_handled_once_and_in_order_through_failures_redrives_and_restarts() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut model =
            Model { queue: (0..MESSAGES).map(|n| (n, None)).collect(), ..Model::default() };
        for step in 0..30_000 {
            let has_faults = step < 2000;
            let fails = has_faults && random.u8(..4) == 0;
            match random.u8(..100) {
                0 if has_faults => model.restart(&mut random),
                1..4 => model.queue.extend(model.failed.drain(..).map(|(n, at)| (n, Some(at)))),
                4..7 => model.returning.pop().into_iter().for_each(|(n, at)| model.hold(at, n)),
                7..25 => model.receive(fails),
                25..45 => model.run(fails),
                // The reader also rotates the queue now and then with no work.
                step if step < 50 || model.index.has_work() => model.read_held(),
                _ => {}
            }
            if model.handled.len() == MESSAGES as usize {
                break;
            }
        }
        model.handled.sort_by_key(|n| n % KEYS);
        let in_order = (0..KEYS).flat_map(|key| (key..MESSAGES).step_by(KEYS as usize));
        assert_eq!(model.handled, Vec::from_iter(in_order), "seed {seed}");
        assert_eq!(model.index.size(), (0, 0), "seed {seed}");
    }
}
