//! Drives an engine one step at a time.

use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, Timestamp, doc};
use dispatcher_query::engine::{DocumentLookup, Engine, Lookup, Outcome, Outgoing, Run, Sequence};
use dispatcher_query::{Change, Query, Rows};
use serde_json::{Value, json};

pub(crate) const FRESH: Sequence = Sequence { last: 0, reserved: 1000 };

pub(crate) struct Bench {
    pub(crate) engine: Engine,
    pub(crate) now: Duration,
}

impl Bench {
    /// With each query registered and served an empty result, in collections with no collation.
    pub(crate) fn with(queries: impl IntoIterator<Item = Query>) -> Self {
        Self::on(Engine::new(1000, usize::MAX), queries)
    }

    pub(crate) fn on(engine: Engine, queries: impl IntoIterator<Item = Query>) -> Self {
        let mut bench = Self { engine, now: ms(0) };
        queries.into_iter().for_each(|query| bench.engine.register(query, FRESH, ms(0)));
        bench.answer_collations(Some(true));
        bench.run_all(&[]);
        bench.replies();
        bench
    }

    /// A message of an external feed, which comes after every pause.
    pub(crate) fn change(&mut self, fields: Value) {
        self.now += ms(2000);
        self.engine.changed(&change(1, fields), self.now);
    }

    /// An event of the embedded feed, which comes after every pause.
    pub(crate) fn event(&mut self, fields: Document) {
        self.now += ms(2000);
        self.engine.changed(&event(1, fields), self.now);
    }

    /// Says how many there were.
    pub(crate) fn answer_collations(&mut self, is_simple: Option<bool>) -> usize {
        let mut answered = 0;
        while let Some(lookup) = self.engine.poll_lookup() {
            let Lookup::Collation(lookup) = lookup else { panic!("{lookup:?}") };
            self.engine.collation_found(lookup, is_simple);
            answered += 1;
        }
        answered
    }

    pub(crate) fn lookup(&mut self) -> DocumentLookup {
        match self.engine.poll_lookup() {
            Some(Lookup::Documents(lookup)) => lookup,
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn found(&mut self, lookup: DocumentLookup, documents: &[Document]) {
        let documents = Vec::from_iter(documents.iter().map(raw));
        self.engine.documents_found(lookup, Some(&documents), self.now);
    }

    pub(crate) fn start(&mut self) -> Run {
        self.now = self.now.max(self.engine.next_run_at().unwrap());
        self.engine.poll_run(self.now).unwrap()
    }

    pub(crate) fn finish(&mut self, run: &Run, outcome: Outcome) {
        self.engine.finished(run, outcome, ms(1), self.now);
    }

    pub(crate) fn answer(&mut self, run: &Run, documents: &[Value]) {
        let document = |json: &Value| Bson::try_from(json.clone()).unwrap().as_document().cloned();
        self.finish(run, rows(run, &Vec::from_iter(documents.iter().filter_map(document))));
    }

    /// Gives all runs that are due the same result, and says how many they were.
    pub(crate) fn run_all(&mut self, documents: &[Value]) -> usize {
        let runs: Vec<_> = std::iter::from_fn(|| self.engine.poll_run(self.now)).collect();
        runs.iter().for_each(|run| self.answer(run, documents));
        runs.len()
    }

    pub(crate) fn replies(&mut self) -> Vec<Value> {
        let mut replies = Vec::new();
        while let Some(Outgoing::Reply { ticket, body }) = self.engine.poll_outgoing(self.now) {
            self.engine.settled(&ticket, true, self.now);
            replies.push(serde_json::from_slice(&body).unwrap());
        }
        replies
    }

    pub(crate) fn after_a_write(&mut self, documents: &[Value]) -> Vec<Value> {
        self.change(json!({}));
        self.run_all(documents);
        self.replies()
    }
}

pub(crate) fn orders(name: &str) -> Query {
    Query::new(name, "shop", "orders")
}

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn raw(document: &Document) -> RawDocumentBuf {
    document.try_into().unwrap()
}

pub(crate) fn rows(run: &Run, documents: &[Document]) -> Outcome {
    let mut rows = Rows::default();
    documents.iter().for_each(|document| rows.push(&raw(document), &run.find).unwrap());
    Outcome::Rows(rows)
}

/// An external feed's insert into `shop.orders` at second `time`, unless `fields` says otherwise.
/// It has no id, so only an update's fields can rule a query out.
pub(crate) fn change(time: u32, fields: Value) -> Change {
    let mut body = json!({
        "op": "insert",
        "database": "shop",
        "collection": "orders",
        "clusterTime": { "$timestamp": { "t": time, "i": 1 } },
    });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Change::parse(body.to_string().as_bytes()).unwrap()
}

/// An event of the embedded feed in `shop.orders`, at second `time`.
pub(crate) fn event(time: u32, fields: Document) -> Change {
    let mut event =
        doc! { "clusterTime": Timestamp { time, increment: 1 }, "collections": ["orders"] };
    event.extend(fields);
    Change::of_event("shop", &raw(&event)).remove(0)
}

pub(crate) fn insert(id: impl Into<Bson>, document: Document) -> Document {
    doc! { "operationType": "insert", "key": { "_id": id.into() }, "document": document }
}

pub(crate) fn update(id: impl Into<Bson>, set: Document) -> Document {
    let paths = Vec::from_iter(set.keys().cloned());
    doc! { "operationType": "update", "key": { "_id": id.into() }, "paths": paths, "updated": set }
}

pub(crate) fn delete(id: impl Into<Bson>) -> Document {
    doc! { "operationType": "delete", "key": { "_id": id.into() } }
}
