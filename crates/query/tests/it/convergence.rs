//! Drives the engine and real views through any order of writes, runs and faults.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use bson::doc;
use dispatcher_query::engine::{Engine, Outcome, Outgoing, Run, Sequence, Ticket};
use dispatcher_query::{Change, Code, Failure, Find, Mode, Query, Step, View};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::{change, ms, rows};

#[derive(Clone, Debug)]
enum Act {
    Write { id: u8, rank: Option<u8> },
    Deliver,
    LoseHistory,
    Start,
    Finish { pick: usize, fault: u8 },
    Send { is_taken: bool },
    Settle,
    Register { client: usize, shape: usize },
    Wait(u64),
}

fn act() -> impl Strategy<Value = Act> {
    prop_oneof![
        6 => (0..8u8, prop::option::weighted(0.8, 0..5u8)).prop_map(|(id, rank)| Act::Write { id, rank }),
        6 => Just(Act::Deliver),
        1 => Just(Act::LoseHistory),
        8 => Just(Act::Start),
        8 => (0..4usize, 0..16u8).prop_map(|(pick, fault)| Act::Finish { pick, fault }),
        8 => prop::bool::weighted(0.9).prop_map(|is_taken| Act::Send { is_taken }),
        8 => Just(Act::Settle),
        1 => (0..3usize, 0..6usize).prop_map(|(client, shape)| Act::Register { client, shape }),
        4 => (0..1500u64).prop_map(Act::Wait),
    ]
}

struct World {
    engine: Engine,
    now: Duration,
    /// The collection after each write. A write's index is its cluster time.
    history: Vec<BTreeMap<u8, u8>>,
    feed: VecDeque<Change>,
    running: Vec<(Run, Vec<Value>)>,
    unsettled: VecDeque<(Ticket, bool)>,
    clients: HashMap<String, Client>,
}

struct Client {
    find: Find,
    view: View,
    sequence: i64,
}

fn evaluate(find: &Find, data: &BTreeMap<u8, u8>) -> Vec<Value> {
    let mut found: Vec<_> = data.iter().filter(|(_, rank)| **rank > 0).collect();
    if !find.sort.is_empty() {
        found.sort_by_key(|(id, rank)| (**rank, **id));
    }
    found.truncate(if find.limit == 0 { usize::MAX } else { find.limit as usize });
    found.iter().map(|(id, rank)| json!({ "_id": { "n": id }, "rank": rank })).collect()
}

impl World {
    fn new() -> Self {
        let mut world = Self {
            engine: Engine::new(usize::MAX),
            now: ms(0),
            history: vec![BTreeMap::new()],
            feed: VecDeque::new(),
            running: Vec::new(),
            unsettled: VecDeque::new(),
            clients: HashMap::new(),
        };
        (0..3).for_each(|client| world.register(client, client));
        world
    }

    fn register(&mut self, client: usize, shape: usize) {
        let mut query = Query::new(client.to_string(), "shop", "orders");
        query = query.mode(if shape < 4 { Mode::Diff } else { Mode::Results });
        query = query.sort(if matches!(shape % 3, 1 | 2) {
            doc! { "rank": 1 }
        } else {
            doc! {}
        });
        query = query.limit(if shape % 3 > 1 { 3 } else { 0 });
        let new = || Client { find: Find::default(), view: View::default(), sequence: 0 };
        self.clients.entry(query.name.clone()).or_insert_with(new).find = query.find.clone();
        self.engine.register(query, Sequence { last: 0, reserved: 2 }, self.now);
    }

    fn act(&mut self, act: Act) -> Option<()> {
        match act {
            Act::Write { id, rank } => {
                let mut data = self.history.last()?.clone();
                match rank {
                    Some(rank) => data.insert(id, rank),
                    None => data.remove(&id),
                };
                self.feed.push_back(change(self.history.len() as u32, json!({})));
                self.history.push(data);
            }
            Act::Deliver => self.engine.changed(&self.feed.pop_front()?, self.now),
            Act::LoseHistory => self.feed = [change(0, json!({ "op": "resync" }))].into(),
            Act::Start => {
                let run = self.engine.poll_run(self.now)?;
                // The read is as stale as the run permits.
                let at = run.after.map_or(self.history.len() - 1, |after| after.time as usize);
                let found = evaluate(&run.find, &self.history[at]);
                self.running.push((run, found));
            }
            Act::Finish { pick, fault } => {
                let (run, found) = self.running.remove(pick.checked_rem(self.running.len())?);
                let outcome = match fault {
                    1 => Outcome::Interrupted,
                    2 => Outcome::FailedTemporarily(Failure::new(Code::QueryTimedOut, "slow")),
                    _ => rows(&found),
                };
                self.engine.finished(&run, outcome, ms(1), self.now);
            }
            Act::Send { is_taken } => match self.engine.poll_outgoing(self.now)? {
                Outgoing::Reserve { key, up_to } => self.engine.reserved(&key, up_to, self.now),
                Outgoing::Reply { ticket, body } => {
                    self.clients.get_mut(&*ticket.key)?.receive(&body, is_taken);
                    self.unsettled.push_back((ticket, is_taken));
                }
            },
            Act::Settle => {
                let (ticket, is_taken) = self.unsettled.pop_front()?;
                self.engine.settled(&ticket, is_taken, self.now);
            }
            Act::Register { client, shape } => self.register(client, shape),
            Act::Wait(millis) => self.now += ms(millis),
        }
        Some(())
    }

    fn calm_down(&mut self) {
        let finish = Act::Finish { pick: 0, fault: 0 };
        let steps = [Act::Deliver, Act::Start, finish, Act::Send { is_taken: true }, Act::Settle];
        for _ in 0..1000 {
            self.now += ms(60_000);
            if steps.iter().filter_map(|step| self.act(step.clone())).count() == 0 {
                return;
            }
        }
        panic!("the engine never came to rest");
    }
}

impl Client {
    fn receive(&mut self, body: &[u8], is_taken: bool) {
        let reply: Value = serde_json::from_slice(body).unwrap();
        if let Some(sequence) = reply["sequence"].as_i64() {
            self.sequence += 1;
            assert_eq!(sequence, self.sequence);
        }
        if is_taken {
            assert_ne!(self.view.apply(body), Step::Gap, "{reply}");
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn applying_the_diffs_always_gives_the_results(acts in prop::collection::vec(act(), 0..300)) {
        let mut world = World::new();
        for act in acts {
            world.act(act);
        }
        world.calm_down();
        for Client { find, view, .. } in world.clients.values() {
            let documents = view.documents().iter();
            let mut seen: Vec<_> = documents.map(|d| serde_json::to_value(d).unwrap()).collect();
            if find.sort.is_empty() {
                seen.sort_by_key(|document| document["_id"]["n"].as_u64());
            }
            prop_assert_eq!(seen, evaluate(find, world.history.last().unwrap()));
        }
    }
}

#[test]
fn a_view_ignores_stale_replies_and_notices_a_gap() {
    let mut view = View::default();
    let mut apply = |reply: Value| view.apply(reply.to_string().as_bytes());
    let diff = |sequence: i64| json!({ "kind": "diff", "sequence": sequence, "removed": [null] });
    let documents = json!([{ "_id": null, "n": { "$numberDouble": "NaN" } }]);
    let results =
        |sequence: i64| json!({ "kind": "results", "sequence": sequence, "documents": documents });

    assert_eq!(apply(diff(4)), Step::Gap);
    assert_eq!(apply(results(5)), Step::Changed);
    assert_eq!(apply(results(9)), Step::Unchanged);
    assert_eq!(apply(diff(6)), Step::Unchanged);
    assert_eq!(apply(json!({ "kind": "of a later release" })), Step::Unchanged);
    assert_eq!(apply(diff(10)), Step::Changed);
    assert_eq!(apply(diff(12)), Step::Gap);
    assert_eq!(view.documents().len(), 0);

    view.registered();
    assert_eq!(view.apply(results(1).to_string().as_bytes()), Step::Changed);
}
