//! Matching by value against MongoDB itself: no query whose result has changed is ever ruled out.
//!
//! The engine gets the real events of generated writes, and MongoDB answers its lookups. After each
//! step MongoDB runs every query, whether or not the engine asked for that.

mod generate;

use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, doc};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::{Encoder, Entry, Source};
use dispatcher_query::engine::{Engine, Lookup, Outcome, Outgoing, Sequence};
use dispatcher_query::{Change, Code, Failure, Mode, Query, Rows, View};
use dispatcher_runtime::encode::Changes;
use dispatcher_testkit::{Mongo, in_time};
use futures_util::{StreamExt, TryStreamExt, stream};
use mongodb::{Collection, Database};

use self::generate::{Generator, Write, families};

const SEED_VARIABLE: &str = "DISPATCHER_MATCHING_SEED";
const QUERIES: usize = 30;
const STEPS: usize = 30;

#[tokio::test]
async fn no_changed_result_is_ruled_out() {
    compare(Setting::Plain).await;
}

#[tokio::test]
async fn no_changed_result_is_ruled_out_by_a_pre_image() {
    compare(Setting::PreImages).await;
}

#[tokio::test]
async fn no_changed_result_is_ruled_out_with_an_external_feed() {
    compare(Setting::ExternalFeed).await;
}

#[tokio::test]
async fn no_changed_result_is_ruled_out_under_a_collation() {
    compare(Setting::Collation).await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Plain,
    PreImages,
    ExternalFeed,
    Collation,
}

/// Counts one for each query in each step.
#[derive(Debug, Default)]
struct Tally {
    checked: usize,
    changed: usize,
    ruled_out: usize,
    failed: usize,
}

/// The documents of a result, or MongoDB's error.
type Answer = Result<Vec<RawDocumentBuf>, String>;

/// One collection with its queries.
struct Round {
    setting: Setting,
    database: Database,
    collection: Collection<Document>,
    source: ChangeStreamSource,
    engine: Engine,
    now: Duration,
    queries: Vec<Query>,
    answers: Vec<Answer>,
    views: Vec<View>,
}

async fn compare(setting: Setting) {
    let seed: u64 = std::env::var(SEED_VARIABLE).map_or(1, |seed| seed.parse().unwrap());
    let database = Mongo::shared().await.database("differential").await;
    let mut seeds = fastrand::Rng::with_seed(seed * 4 + setting as u64);
    // A collation matters only to the family of strings, which is the third.
    let rounds = if setting == Setting::Collation { 2..3 } else { 0..families().len() };
    let mut tally = Tally::default();
    for number in rounds {
        let mut generator = Generator::new(seeds.u64(..), number);
        let mut round = Round::start(setting, &database, number, &mut generator).await;
        for step in 0..STEPS {
            // After several writes, a lookup finds a later state than its event's.
            let (wanted, mut events) = (generator.random.usize(..8).max(5) - 4, Vec::new());
            while events.len() < wanted {
                if round.write(generator.write()).await {
                    events.push(round.deliver_event().await);
                }
            }
            let before = round.answers.clone();
            let has_run = round.settle().await;
            for (index, query) in round.queries.iter().enumerate() {
                let (old, new) = (&before[index], &round.answers[index]);
                assert!(
                    old == new || has_run[index],
                    "{SEED_VARIABLE}={seed}, {setting:?}, round {number}, step {step}: ruled out \
                     {query:?}\nevents: {events:#?}\nbefore: {}\nafter: {}",
                    show(old),
                    show(new)
                );
                tally.checked += 1;
                tally.changed += usize::from(old != new);
                tally.ruled_out += usize::from(!has_run[index]);
                tally.failed += usize::from(new.is_err());
            }
        }
        round.assert_views_equal_plain_reads().await;
    }
    database.drop().await.unwrap();
    println!("{setting:?}: {tally:?}");
    // Otherwise the comparison has shown little.
    assert!(tally.changed * 20 > tally.checked && tally.failed * 10 < tally.checked, "{tally:?}");
    assert!(tally.ruled_out * 3 > tally.checked || setting == Setting::Collation, "{tally:?}");
}

impl Round {
    async fn start(
        setting: Setting,
        database: &Database,
        number: usize,
        generator: &mut Generator,
    ) -> Self {
        let name = format!("round{number}");
        let mut create = doc! { "create": &name };
        create.extend(match setting {
            Setting::PreImages => doc! { "changeStreamPreAndPostImages": { "enabled": true } },
            Setting::Collation => {
                doc! { "collation": { "locale": "en", "strength": 1, "numericOrdering": true } }
            }
            _ => doc! {},
        });
        database.run_command(create).await.unwrap();
        let client = database.client().clone();
        let queries = (0..QUERIES).map(|n| generator.query(n.to_string(), database.name(), &name));
        let mut round = Self {
            setting,
            database: database.clone(),
            collection: database.collection(&name),
            source: match setting {
                Setting::ExternalFeed => {
                    ChangeStreamSource::changes(client, database.name(), Some(&name))
                }
                _ => ChangeStreamSource::invalidations(client, database.name(), "^round"),
            },
            engine: Engine::new(usize::MAX, usize::MAX),
            now: Duration::ZERO,
            queries: queries.collect(),
            answers: Vec::new(),
            views: vec![View::default(); QUERIES],
        };
        for _ in 0..8 {
            let id = generator.id();
            round.write(Write::Insert(generator.document(id))).await;
        }
        let present = round.source.now().await.unwrap();
        round.source.open(&present).await.unwrap();
        for query in round.queries.clone() {
            round.engine.register(query, Sequence { last: 0, reserved: 1000 }, round.now);
        }
        assert_eq!(round.settle().await, [true; QUERIES]);
        round
    }

    /// Says whether a document has changed. Many writes fail, such as a `$push` to a number.
    async fn write(&self, write: Write) -> bool {
        let (collection, by_id) = (&self.collection, |id: Bson| doc! { "_id": { "$eq": id } });
        let written = match write {
            Write::Insert(document) => collection.insert_one(document).await.map(|_| 1),
            Write::Update(id, update) => {
                collection.update_one(by_id(id), update).await.map(|done| done.modified_count)
            }
            Write::Replace(id, document) => {
                collection.replace_one(by_id(id), document).await.map(|done| done.modified_count)
            }
            Write::Delete(id) => {
                collection.delete_one(by_id(id)).await.map(|done| done.deleted_count)
            }
        };
        written.is_ok_and(|documents| documents == 1)
    }

    /// Gives the next event to the engine, and returns its text.
    async fn deliver_event(&mut self) -> String {
        let read = async {
            loop {
                for entry in self.source.read(1 << 20).await.unwrap() {
                    if let Entry::Document(event) = entry {
                        return event;
                    }
                }
            }
        };
        let event = in_time("an event", read).await;
        let changes = if self.setting == Setting::ExternalFeed {
            let messages = Changes::new().encode(&event).messages.unwrap();
            messages.iter().map(|message| Change::parse(&message.body).unwrap()).collect()
        } else {
            Change::of_event(self.database.name(), &event)
        };
        changes.iter().for_each(|change| self.engine.changed(change, self.now));
        show(&Ok(vec![event]))
    }

    /// Reads every query afresh, and does the engine's work. Says which queries it wanted run.
    async fn settle(&mut self) -> Vec<bool> {
        let reads = self.queries.iter().map(|query| read(&self.database, query.find.command()));
        self.answers = stream::iter(reads).buffered(4).collect().await;
        let mut has_run = vec![false; QUERIES];
        loop {
            self.now += Duration::from_secs(2);
            if let Some(lookup) = self.engine.poll_lookup() {
                self.answer(lookup).await;
            } else if let Some(run) = self.engine.poll_run(self.now) {
                let shares_it = |index: &usize| {
                    self.queries[*index].find.fingerprint() == run.find.fingerprint()
                };
                let sharing = Vec::from_iter((0..QUERIES).filter(shares_it));
                sharing.iter().for_each(|index| has_run[*index] = true);
                let outcome = match &self.answers[sharing[0]] {
                    Ok(documents) => {
                        let mut rows = Rows::default();
                        documents.iter().for_each(|found| rows.push(found, &run.find).unwrap());
                        Outcome::Rows(rows)
                    }
                    Err(why) => Outcome::Failed(Failure::new(Code::QueryFailed, why)),
                };
                self.engine.finished(&run, outcome, Duration::ZERO, self.now);
            } else if let Some(Outgoing::Reply { ticket, body }) =
                self.engine.poll_outgoing(self.now)
            {
                self.views[ticket.key.parse::<usize>().unwrap()].apply(&body);
                self.engine.settled(&ticket, true, self.now);
            } else {
                return has_run;
            }
        }
    }

    async fn answer(&mut self, lookup: Lookup) {
        match lookup {
            Lookup::Collation(lookup) => {
                self.engine.collation_found(lookup, Some(self.setting != Setting::Collation));
            }
            Lookup::Documents(lookup) => {
                let find = doc! {
                    "find": &lookup.namespace.collection,
                    "filter": lookup.filter.clone(),
                    "projection": lookup.projection.clone(),
                };
                let found = read(&self.database, find).await.unwrap();
                self.engine.documents_found(lookup, Some(&found), self.now);
            }
        }
    }

    /// The steps trust `Find::command`. This reads each query as a client of MongoDB would.
    async fn assert_views_equal_plain_reads(&self) {
        for ((query, view), answer) in self.queries.iter().zip(&self.views).zip(&self.answers) {
            let find = &query.find;
            if answer.is_err() {
                continue;
            }
            if query.mode == Mode::Count {
                let total = self.collection.count_documents(find.filter.clone()).await.unwrap();
                assert_eq!(view.count().total, total, "{query:?}");
                continue;
            }
            let mut sort = find.sort.clone();
            sort.insert("_id", 1);
            let plain = doc! {
                "find": self.collection.name(), "filter": &find.filter, "sort": sort,
                "projection": &find.projection, "limit": find.limit,
            };
            let seen = view.documents().iter().map(|seen| RawDocumentBuf::try_from(seen).unwrap());
            let (seen, fresh) = (Ok(seen.collect()), read(&self.database, plain).await);
            assert!(seen == fresh, "{query:?}\nview: {}\nfind: {}", show(&seen), show(&fresh));
        }
    }
}

async fn read(database: &Database, command: Document) -> Answer {
    let cursor = database.run_cursor_command(command).await;
    let cursor = cursor.map_err(|error| error.kind.to_string())?;
    Ok(cursor.with_type::<RawDocumentBuf>().try_collect().await.unwrap())
}

/// With every type spelled out, and long strings cut short.
fn show(answer: &Answer) -> String {
    let Ok(documents) = answer else { return format!("{answer:?}") };
    let documents = documents.iter().map(|raw| Document::try_from(raw.as_ref()).unwrap());
    let text = Bson::from_iter(documents).into_canonical_extjson().to_string();
    text.replace(&"x".repeat(1000), "").replace('"', "")
}
