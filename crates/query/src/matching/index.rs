//! Finds the conditions that a document may meet, without trying each.

use std::collections::{BTreeSet, HashMap};

use iset::IntervalMap;

use super::condition::{Condition, Test};
use super::values::{DocumentValues, Values};

pub(crate) type QueryId = u64;

/// Enough to tell a value that few queries ask for from one that many do.
const MAX_COST: usize = 64;

/// Each condition is stored under tests of which a document must pass one to meet it.
#[derive(Debug, Default)]
pub(super) struct ConditionIndex(HashMap<Box<str>, PathIndex>);

#[derive(Debug, Default)]
struct PathIndex {
    queries: BTreeSet<QueryId>,
    /// By the digest of the key.
    values: BTreeSet<(u64, QueryId)>,
    /// By the prefixes of the keys.
    intervals: IntervalMap<u128, BTreeSet<QueryId>>,
}

impl ConditionIndex {
    pub(super) fn insert(&mut self, query: QueryId, condition: &Condition) {
        for (path, test) in self.choose(condition).1 {
            let index = self.0.entry(path.into()).or_default();
            index.queries.insert(query);
            match test {
                Test::OneOf(keys) => index.values.extend(keys.iter().map(|k| (k.digest(), query))),
                Test::Within(interval) => {
                    index.intervals.entry(interval.prefixes()).or_default().insert(query);
                }
            }
        }
    }

    pub(super) fn remove(&mut self, query: QueryId, condition: &Condition) {
        for (path, test) in condition.tests() {
            let Some(index) = self.0.get_mut(path) else { continue };
            index.remove(query, test);
            if index.queries.is_empty() {
                self.0.remove(path);
            }
        }
    }

    /// At least the queries whose condition the document may meet.
    pub(super) fn candidates<'a>(&'a self, document: &mut DocumentValues<'a>) -> BTreeSet<QueryId> {
        let mut found = BTreeSet::new();
        for (path, index) in &self.0 {
            match document.at(path) {
                Some(values) => index.find(values, &mut found),
                None => found.extend(&index.queries),
            }
        }
        found
    }

    /// The tests to store the condition under, and their cost. Of several that must all be passed it
    /// takes the one that the fewest queries share, such as the customer and not the status.
    fn choose<'a>(&self, condition: &'a Condition) -> (usize, Vec<(&'a str, &'a Test)>) {
        match condition {
            Condition::All(parts) => {
                let choices = parts.iter().map(|part| self.choose(part));
                choices.min_by_key(|(cost, _)| *cost).unwrap_or_default()
            }
            Condition::Any(parts) => {
                let (costs, tests): (Vec<_>, Vec<_>) =
                    parts.iter().map(|part| self.choose(part)).unzip();
                (costs.into_iter().max().unwrap_or(0), tests.concat())
            }
            Condition::Field(path, test) => {
                (self.0.get(path).map_or(0, |index| index.cost(test)), vec![(path, test)])
            }
        }
    }
}

impl PathIndex {
    fn find(&self, values: &Values, found: &mut BTreeSet<QueryId>) {
        found.extend(values.keys.iter().flat_map(|key| self.with_digest(key.digest())));
        for keys in values.keys.chunk_by(|one, other| one.class() == other.class()) {
            let (least, most) = (&keys[0], &keys[keys.len() - 1]);
            found.extend(self.intervals.values(least.prefix()..=most.prefix()).flatten());
        }
    }

    /// How many other queries a document that passes the test may have to be tried against.
    fn cost(&self, test: &Test) -> usize {
        match test {
            Test::OneOf(keys) => {
                let sharing = keys.iter().map(|key| self.with_digest(key.digest()).take(MAX_COST));
                sharing.map(Iterator::count).max().unwrap_or(0)
            }
            Test::Within(interval) => {
                self.intervals.values(interval.prefixes()).flatten().take(MAX_COST).count()
            }
        }
    }

    fn remove(&mut self, query: QueryId, test: &Test) {
        self.queries.remove(&query);
        match test {
            Test::OneOf(keys) => {
                for key in keys {
                    self.values.remove(&(key.digest(), query));
                }
            }
            Test::Within(interval) => {
                let Some(queries) = self.intervals.get_mut(interval.prefixes()) else { return };
                if queries.remove(&query) && queries.is_empty() {
                    self.intervals.remove(interval.prefixes());
                }
            }
        }
    }

    fn with_digest(&self, digest: u64) -> impl Iterator<Item = QueryId> {
        self.values.range((digest, 0)..=(digest, QueryId::MAX)).map(|(_, query)| *query)
    }
}
