//! Drives the engine and real views through any order of writes, lookups, runs and faults.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use bson::{Bson, Document, Timestamp, doc};
use dispatcher_query::engine::{Engine, Lookup, Outcome, Outgoing, Run, Sequence, Ticket};
use dispatcher_query::{Change, Code, Failure, Find, Mode, Step, View};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::bench::{change, delete, event, insert, ms, orders, raw, rows, update};

const FIELDS: [&str; 3] = ["group", "rank", "note"];
const CLIENTS: usize = 4;

/// The values of [`FIELDS`], by id.
type Data = BTreeMap<i32, [i32; 3]>;

#[derive(Clone, Debug)]
enum Act {
    Write {
        id: i32,
        write: Write,
        detail: Detail,
    },
    Deliver,
    LoseHistory,
    Ask,
    /// A read sees `ahead` more writes than it must, or as many as there are.
    Answer {
        ahead: usize,
        fault: u8,
    },
    Start {
        ahead: usize,
    },
    Finish {
        pick: usize,
        fault: u8,
    },
    Send {
        is_taken: bool,
    },
    Settle,
    Register {
        client: usize,
        shape: Shape,
    },
    Wait(u64),
    Check,
}

#[derive(Clone, Debug)]
enum Write {
    Put([i32; 3]),
    Set([Option<i32>; 3]),
    Delete,
}

/// How much a change tells.
#[derive(Clone, Copy, Debug)]
enum Detail {
    Usual,
    WithPreImage,
    WithoutValues,
    WithoutId,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    filter: usize,
    form: usize,
}

fn shape() -> impl Strategy<Value = Shape> {
    (0..6usize, 0..10usize).prop_map(|(filter, form)| Shape { filter, form })
}

fn act() -> impl Strategy<Value = Act> {
    let write = prop_oneof![
        3 => prop::array::uniform3(0..3).prop_map(Write::Put),
        5 => prop::array::uniform3(prop::option::weighted(0.4, 0..3)).prop_map(Write::Set),
        2 => Just(Write::Delete),
    ];
    let detail = prop_oneof![
        10 => Just(Detail::Usual),
        10 => Just(Detail::WithPreImage),
        4 => Just(Detail::WithoutValues),
        1 => Just(Detail::WithoutId),
    ];
    let ahead = || prop::sample::select(vec![0, 0, 1, 2, 99]);
    prop_oneof![
        24 => (0..4, write, detail).prop_map(|(id, write, detail)| Act::Write { id, write, detail }),
        28 => Just(Act::Deliver),
        1 => Just(Act::LoseHistory),
        12 => Just(Act::Ask),
        12 => (ahead(), 0..16u8).prop_map(|(ahead, fault)| Act::Answer { ahead, fault }),
        24 => ahead().prop_map(|ahead| Act::Start { ahead }),
        16 => (0..4usize, 0..24u8).prop_map(|(pick, fault)| Act::Finish { pick, fault }),
        16 => prop::bool::weighted(0.9).prop_map(|is_taken| Act::Send { is_taken }),
        16 => Just(Act::Settle),
        2 => (0..CLIENTS, shape()).prop_map(|(client, shape)| Act::Register { client, shape }),
        8 => (0..1500u64).prop_map(Act::Wait),
        4 => Just(Act::Check),
    ]
}

struct World {
    engine: Engine,
    now: Duration,
    /// The collection after each write. A write's index is its cluster time.
    history: Vec<Data>,
    feed: VecDeque<Change>,
    asked: VecDeque<Lookup>,
    running: Vec<(Run, Vec<Document>)>,
    unsettled: VecDeque<(Ticket, bool)>,
    clients: HashMap<String, Client>,
}

#[derive(Default)]
struct Client {
    find: Find,
    view: View,
    sequence: i64,
}

fn key(id: i32) -> Document {
    doc! { "n": id }
}

fn document(id: i32, [group, rank, note]: [i32; 3]) -> Document {
    doc! { "_id": key(id), "group": group, "rank": rank, "note": note }
}

fn matches(filter: &Document, document: &Document) -> bool {
    filter.iter().all(|(field, condition)| match condition {
        Bson::Array(branches) => {
            branches.iter().any(|branch| matches(branch.as_document().unwrap(), document))
        }
        Bson::Document(operator) => match (operator.get_i32("$gte"), document.get_i32(field)) {
            (Ok(least), Ok(value)) => value >= least,
            _ => operator.get("$ne") != document.get(field),
        },
        value => Some(value) == document.get(field),
    })
}

fn project(document: Document, projection: &Document) -> Document {
    let is_kept =
        |field: &str| projection.is_empty() || field == "_id" || projection.contains_key(field);
    let computed_id = projection.get_str("_id").ok().and(document.get("rank").cloned());
    let mut shown = Document::from_iter(document.into_iter().filter(|(field, _)| is_kept(field)));
    shown.extend(computed_id.map(|id| ("_id".to_owned(), id)));
    shown
}

/// What MongoDB gives for the query's command.
fn evaluate(find: &Find, data: &Data) -> Vec<Document> {
    let all = data.iter().map(|(id, values)| document(*id, *values));
    let mut found = Vec::from_iter(all.filter(|document| matches(&find.filter, document)));
    if find.is_count {
        let mut groups = BTreeMap::<_, i64>::new();
        for document in found {
            *groups
                .entry(find.group_by.as_ref().and(document.get_i32("note").ok()))
                .or_default() += 1;
        }
        return groups.into_iter().map(|(id, count)| doc! { "_id": id, "count": count }).collect();
    }
    if !find.sort.is_empty() {
        found.sort_by_key(|document| document.get_i32("rank").unwrap());
    }
    found.truncate(if find.limit == 0 { usize::MAX } else { find.limit as usize });
    found.into_iter().map(|document| project(document, &find.projection)).collect()
}

impl World {
    fn new(shapes: [Shape; CLIENTS]) -> Self {
        let mut world = Self {
            engine: Engine::new(usize::MAX, usize::MAX),
            now: ms(0),
            history: vec![Data::new()],
            feed: VecDeque::new(),
            asked: VecDeque::new(),
            running: Vec::new(),
            unsettled: VecDeque::new(),
            clients: HashMap::new(),
        };
        shapes.into_iter().enumerate().for_each(|(client, shape)| world.register(client, shape));
        world
    }

    fn register(&mut self, client: usize, Shape { filter, form }: Shape) {
        let filters = [
            doc! {},
            doc! { "group": 0 },
            doc! { "group": { "$gte": 1 }, "rank": { "$gte": 1 } },
            doc! { "group": 1, "note": { "$ne": 1 } },
            doc! { "$or": [{ "group": 2 }, { "rank": 0 }] },
            doc! { "group": { "$ne": 1 } },
        ];
        let query = orders(&client.to_string()).filter(filters[filter].clone());
        let by_rank = doc! { "rank": 1 };
        let query = match form {
            0 => query.mode(Mode::Diff),
            1 => query.mode(Mode::Diff).sort(by_rank),
            2 => query.mode(Mode::Diff).sort(by_rank).limit(2),
            3 => query.mode(Mode::Diff).limit(1).projection(by_rank),
            4 => query.sort(by_rank),
            5 => query.sort(by_rank).limit(1).projection(doc! { "note": 1 }),
            6 => query.projection(doc! { "_id": 0, "note": 1 }),
            7 => query.projection(doc! { "_id": "$rank" }),
            8 => query.mode(Mode::Count),
            _ => query.group_by("note"),
        };
        self.clients.entry(query.name.clone()).or_default().find = query.find.clone();
        self.engine.register(query, Sequence { last: 0, reserved: 2 }, self.now);
    }

    fn write(&mut self, id: i32, write: Write, detail: Detail) -> Option<()> {
        let mut data = self.history.last()?.clone();
        let before = data.get(&id).map(|values| document(id, *values));
        let mut fields = match write {
            Write::Put(values) => {
                let mut fields = insert(key(id), document(id, values));
                if data.insert(id, values).is_some() {
                    fields.insert("operationType", "replace");
                }
                fields
            }
            Write::Set(new) => {
                let (values, mut set) = (data.get_mut(&id)?, Document::new());
                for (index, value) in (0..3).filter_map(|index| Some((index, new[index]?))) {
                    values[index] = value;
                    set.insert(FIELDS[index], value);
                }
                update(key(id), set)
            }
            Write::Delete => data.remove(&id).map(|_| delete(key(id)))?,
        };
        match detail {
            Detail::Usual => {}
            Detail::WithPreImage => {
                fields.extend(before.map(|it| ("before".to_owned(), it.into())))
            }
            Detail::WithoutValues => drop((fields.remove("document"), fields.remove("updated"))),
            Detail::WithoutId => drop(fields.remove("key")),
        }
        self.feed.push_back(event(self.history.len() as u32, fields));
        self.history.push(data);
        Some(())
    }

    fn read(&self, after: Option<Timestamp>, ahead: usize) -> &Data {
        let present = self.history.len() - 1;
        &self.history[after.map_or(present, |after| present.min(after.time as usize + ahead))]
    }

    fn answer(&mut self, lookup: Lookup, ahead: usize, has_failed: bool) {
        match lookup {
            Lookup::Collation(lookup) => {
                self.engine.collation_found(lookup, (!has_failed).then_some(true));
            }
            Lookup::Documents(lookup) => {
                let ids = lookup.filter.get_document("_id").unwrap().get_array("$in").unwrap();
                let found = (self.read(lookup.after, ahead).iter())
                    .filter(|(id, _)| ids.contains(&key(**id).into()))
                    .map(|(id, values)| raw(&project(document(*id, *values), &lookup.projection)));
                let found = (!has_failed).then(|| Vec::from_iter(found));
                self.engine.documents_found(lookup, found.as_deref(), self.now);
            }
        }
    }

    fn act(&mut self, act: Act) -> Option<()> {
        match act {
            Act::Write { id, write, detail } => self.write(id, write, detail)?,
            Act::Deliver => self.engine.changed(&self.feed.pop_front()?, self.now),
            Act::LoseHistory => self.feed = [change(0, json!({ "op": "resync" }))].into(),
            Act::Ask => self.asked.push_back(self.engine.poll_lookup()?),
            Act::Answer { ahead, fault } => {
                let lookup = self.asked.pop_front()?;
                self.answer(lookup, ahead, fault == 1);
            }
            Act::Start { ahead } => {
                let run = self.engine.poll_run(self.now)?;
                let found = evaluate(&run.find, self.read(run.after, ahead));
                self.running.push((run, found));
            }
            Act::Finish { pick, fault } => {
                let (run, found) = self.running.remove(pick.checked_rem(self.running.len())?);
                let outcome = match fault {
                    1 => Outcome::Interrupted(Failure::new(Code::QueryFailed, "no primary")),
                    2 => Outcome::FailedTemporarily(Failure::new(Code::QueryTimedOut, "slow")),
                    _ => rows(&run, &found),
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
            // A later write could make good what an earlier one has missed.
            Act::Check => {
                self.calm_down();
                let data = self.history.last()?;
                self.clients.values().for_each(|client| client.assert_has_result_for(data));
            }
        }
        Some(())
    }

    fn calm_down(&mut self) {
        let steps = [
            Act::Deliver,
            Act::Ask,
            Act::Answer { ahead: 0, fault: 0 },
            Act::Start { ahead: 0 },
            Act::Finish { pick: 0, fault: 0 },
            Act::Send { is_taken: true },
            Act::Settle,
        ];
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
        let reply: serde_json::Value = serde_json::from_slice(body).unwrap();
        if let Some(sequence) = reply["sequence"].as_i64() {
            self.sequence += 1;
            assert_eq!(sequence, self.sequence);
        }
        if is_taken {
            assert_ne!(self.view.apply(body), Step::Gap, "{reply}");
        }
    }

    fn assert_has_result_for(&self, data: &Data) {
        let Self { find, view, .. } = self;
        let (mut seen, mut expected) = (view.documents().to_vec(), evaluate(find, data));
        if find.is_count {
            let total: i64 = expected.iter().map(|group| group.get_i64("count").unwrap()).sum();
            assert_eq!(view.count().total as i64, total, "{find:?}");
            let groups = view.count().groups.iter();
            seen = groups.map(|(id, count)| doc! { "_id": id, "count": *count as i64 }).collect();
            expected.retain(|_| find.group_by.is_some());
        } else if find.projection.get_i32("_id").is_ok() {
            expected.iter_mut().for_each(|document| drop(document.remove("_id")));
        } else if find.sort.is_empty() {
            seen.sort_by_key(|it| it.get_document("_id").ok().map(|id| id.get_i32("n").unwrap()));
        }
        assert_eq!(seen, expected, "{find:?}");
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
    fn applying_the_replies_always_gives_the_results(
        shapes in prop::array::uniform4(shape()),
        acts in prop::collection::vec(act(), 0..400),
    ) {
        let mut world = World::new(shapes);
        for act in acts.into_iter().chain([Act::Check]) {
            world.act(act);
        }
    }
}
