//! Instances that share feeds by the rules of `balance`, each with a late view and a slow stop.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dispatcher_core::balance::{GIVING_UP_TIME, Member, SETTLING_TIME, assign, requests, steps};
use fastrand::Rng;

/// A step is 100 ms.
const SECOND: u32 = 10;
const LEASE: u32 = 6 * SECOND;

type View = (Vec<u32>, Vec<Member<u32>>, BTreeMap<u32, u32>);

#[derive(Default)]
struct Instance {
    started_at: u32,
    crashed_at: Option<u32>,
    is_leaving: bool,
    /// What it read, and when it acts on that.
    view: Option<(u32, View)>,
    next_round: u32,
    /// Each feed that it runs, and when that asks for its lease or gives it up.
    starting: BTreeMap<u32, u32>,
    stopping: BTreeMap<u32, u32>,
    running: BTreeSet<u32>,
}

struct Fleet {
    rng: Rng,
    now: u32,
    feeds: BTreeSet<u32>,
    instances: BTreeMap<u32, Instance>,
    leases: BTreeMap<u32, u32>,
    /// How often a running instance has given up a lease.
    handovers: usize,
}

impl Fleet {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let feeds = (0..rng.u32(1..70)).collect();
        Self { rng, now: 0, feeds, instances: [].into(), leases: [].into(), handovers: 0 }
    }

    fn join(&mut self) -> u32 {
        let id = self.rng.u32(..);
        self.instances.insert(id, Instance { started_at: self.now, ..Instance::default() });
        id
    }

    fn any(&mut self) -> &mut Instance {
        let index = self.rng.usize(..self.instances.len());
        self.instances.values_mut().nth(index).unwrap()
    }

    fn view(&self) -> View {
        let member = |instance: &Instance| Member {
            feeds: if instance.is_leaving { [].into() } else { self.feeds.clone() },
            is_ready: true,
            age: Duration::from_millis(100) * (self.now - instance.started_at),
        };
        let ids = self.instances.keys().copied().collect();
        (ids, self.instances.values().map(member).collect(), self.leases.clone())
    }

    fn run(&mut self, steps: u32) {
        for _ in 0..steps {
            self.now += 1;
            let now = self.now;
            self.instances.retain(|_, it| match it.crashed_at {
                Some(at) => now < at + LEASE,
                None => !it.is_leaving || !it.running.is_empty(),
            });
            self.leases.retain(|_, owner| self.instances.contains_key(owner));
            for id in Vec::from_iter(self.instances.keys().copied()) {
                self.step(id);
            }
        }
    }

    fn step(&mut self, id: u32) {
        let (now, it) = (self.now, &self.instances[&id]);
        if it.crashed_at.is_some() {
            return;
        }
        let view = (now >= it.next_round).then(|| self.view());
        let (it, rng) = (self.instances.get_mut(&id).unwrap(), &mut self.rng);
        if let Some(view) = view {
            let acts_at = now + rng.u32(0..3);
            (it.view, it.next_round) = (Some((acts_at, view)), acts_at + SECOND);
        }
        if let Some((_, (ids, members, leases))) = it.view.take_if(|(at, _)| now >= *at) {
            let index = |id: &u32| ids.binary_search(id).unwrap();
            let owners = leases.iter().map(|(feed, owner)| (*feed, index(owner))).collect();
            let steps = steps(index(&id), &members, owners, &it.running);
            for feed in steps.start {
                assert!(it.running.insert(feed), "{feed} was started twice");
                it.starting.insert(feed, now + rng.u32(0..2 * SECOND));
            }
            for feed in steps.stop {
                it.starting.remove(&feed);
                it.stopping.entry(feed).or_insert(now + rng.u32(0..4 * SECOND));
            }
        }
        it.starting.retain(|feed, at| now < *at || *self.leases.entry(*feed).or_insert(id) != id);
        for (feed, _) in it.stopping.extract_if(.., |_, at| now >= *at) {
            it.running.remove(&feed);
            if self.leases.get(&feed) == Some(&id) {
                self.leases.remove(&feed);
                self.handovers += usize::from(!it.is_leaving && self.feeds.contains(&feed));
            }
        }
    }

    fn shares(&self) -> Vec<usize> {
        let share = |id| self.leases.values().filter(|owner| *owner == id).count();
        self.instances.keys().map(share).collect()
    }

    /// Gives the handovers of the 30 s in which the shares must become even.
    fn settle(&mut self, seed: u64) -> usize {
        self.handovers = 0;
        self.run(30 * SECOND);
        let (shares, leases) = (self.shares(), self.leases.clone());
        assert!(leases.keys().eq(&self.feeds), "seed {seed}: {leases:?}");
        let spread = shares.iter().max().unwrap() - shares.iter().min().unwrap();
        assert!(spread <= 1, "seed {seed}: {shares:?}");
        let handovers = self.handovers;
        self.run(10 * SECOND);
        assert_eq!((&self.leases, self.handovers), (&leases, handovers), "seed {seed}: a flap");
        handovers
    }
}

#[test]
fn a_join_moves_only_the_new_instances_share_and_a_leave_moves_no_other_feed() {
    for seed in 0..40 {
        let mut fleet = Fleet::new(seed);
        fleet.join();
        assert_eq!(fleet.settle(seed), 0);
        for _ in 0..5 {
            let count = fleet.instances.len();
            if count == 1 || count < 5 && fleet.rng.bool() {
                fleet.join();
                assert_eq!(fleet.settle(seed), fleet.feeds.len() / (count + 1), "seed {seed}");
            } else {
                let (now, crashes) = (fleet.now, fleet.rng.bool());
                let instance = fleet.any();
                (instance.crashed_at, instance.is_leaving) = (crashes.then_some(now), !crashes);
                assert_eq!(fleet.settle(seed), 0, "seed {seed}");
            }
        }
    }
}

#[test]
fn shares_become_even_after_any_run_of_changes() {
    for seed in 0..100 {
        let mut fleet = Fleet::new(seed);
        for _ in 0..12 {
            let (now, feed) = (fleet.now, fleet.rng.u32(0..100));
            match fleet.rng.u8(0..5) {
                _ if fleet.instances.is_empty() => drop(fleet.join()),
                0 => drop(fleet.join()),
                1 => drop(fleet.any().crashed_at.get_or_insert(now)),
                2 => fleet.any().is_leaving = true,
                3 => fleet.feeds.extend(feed..feed + 10),
                _ => fleet.feeds.retain(|other| other % 7 != feed % 7),
            }
            let pause = fleet.rng.u32(0..4 * SECOND);
            fleet.run(pause);
        }
        fleet.join();
        fleet.settle(seed);
    }
}

#[test]
fn an_instance_that_crashes_soon_after_each_start_takes_nothing() {
    let mut fleet = Fleet::new(1);
    fleet.feeds = (0..20).collect();
    fleet.join();
    fleet.settle(1);
    let id = fleet.join();
    fleet.run(3 * SECOND);
    assert_eq!(fleet.handovers, 0);
    assert!(fleet.instances[&id].running.is_empty());
}

#[test]
fn a_feed_goes_only_to_an_instance_that_has_it_and_can_work() {
    let member = |feeds: std::ops::Range<u32>, is_ready| Member {
        feeds: feeds.collect(),
        is_ready,
        age: SETTLING_TIME,
    };
    let assigned = |members: &[Member<u32>], owners: &BTreeMap<u32, usize>| {
        Vec::from_iter(assign(members, owners).into_values())
    };
    let all_on_first = (0..6).map(|feed| (feed, 0)).collect();
    let narrow = [member(0..6, true), member(0..1, true)];
    assert_eq!(assigned(&narrow, &all_on_first), [1, 0, 0, 0, 0, 0]);
    let broken = [member(0..6, true), member(0..7, false)];
    assert_eq!(assigned(&broken, &all_on_first), [0, 0, 0, 0, 0, 0, 1]);
    assert_eq!(assigned(&broken, &[].into()), [0, 0, 0, 0, 0, 0, 1]);

    let shared = (0..4).map(|feed| (feed, feed as usize % 2)).collect();
    let lasting = |is_ready| Member { age: GIVING_UP_TIME, ..member(0..4, is_ready) };
    assert_eq!(assigned(&[lasting(true), member(0..4, false)], &shared), [0, 1, 0, 1]);
    assert_eq!(assigned(&[member(0..4, true), lasting(false)], &shared), [0, 1, 0, 1]);
    assert_eq!(assigned(&[lasting(false), lasting(false)], &shared), [0, 1, 0, 1]);
    assert_eq!(assigned(&[lasting(true), lasting(false)], &shared), [0, 0, 0, 0]);
}

#[test]
fn instances_that_ask_for_feeds_from_the_same_late_view_end_even_and_then_ask_no_more() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (instances, owning) = (rng.u32(2..6), rng.u32(1..3));
        let mut owners = BTreeMap::from_iter((0..rng.u32(1..70)).map(|it| (it, rng.u32(..owning))));
        let rounds = (0..10).position(|_| {
            let (view, mut order) = (owners.clone(), Vec::from_iter(0..instances));
            rng.shuffle(&mut order);
            for me in order {
                for feed in requests(&me, &view) {
                    owners.entry(feed).and_modify(|owner| {
                        *owner = if *owner == view[&feed] { me } else { *owner };
                    });
                }
            }
            owners == view
        });
        let shares = (0..instances).map(|me| owners.values().filter(|it| **it == me).count());
        let spread = shares.clone().max().unwrap() - shares.min().unwrap();
        assert!(
            spread <= 1 && rounds.is_some_and(|it| it <= 4),
            "seed {seed}: {rounds:?} {owners:?}"
        );
    }
}

#[test]
fn one_new_instance_asks_for_no_more_than_its_share() {
    let owners = BTreeMap::from_iter((0..65).map(|feed| (feed, feed % 2)));
    assert_eq!(requests(&2, &owners).len(), 21);
    assert!(requests(&1, &owners).is_empty());
}
