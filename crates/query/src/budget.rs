//! Limits the memory of the registered queries themselves, apart from their results.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::find::search;
use crate::{Code, Failure, Find};

/// Estimates of the memory of a registration, of a distinct query, of each field of its filter, which
/// is indexed, and of each other field or array item.
const REGISTRATION_BYTES: usize = 1024;
const QUERY_BYTES: usize = 1536;
const FIELD_BYTES: usize = 640;
const ITEM_BYTES: usize = 256;
/// An estimate of how many copies of a query's text are held, in its parsed form, its identity, its
/// conditions and their indexes.
const COPIES: usize = 6;

/// The memory that queries have been granted. Identical queries share most of theirs.
#[derive(Debug)]
pub struct QueryBudget {
    limit: usize,
    used: usize,
    /// How many registrations each distinct query has, by its digest.
    shared: HashMap<u64, usize>,
}

/// What one registration takes of a [`QueryBudget`].
#[derive(Clone, Copy, Debug)]
pub struct QueryCost {
    digest: u64,
    own: usize,
    shared: usize,
}

impl QueryCost {
    /// For a query whose request has `request_size` bytes.
    pub fn of(find: &Find, request_size: usize) -> Self {
        let (fingerprint, mut hasher) = (find.fingerprint(), DefaultHasher::new());
        fingerprint.hash(&mut hasher);
        let mut shared = QUERY_BYTES + COPIES * fingerprint.len();
        for (part, field_bytes) in
            [(&find.filter, FIELD_BYTES), (&find.projection, ITEM_BYTES), (&find.sort, ITEM_BYTES)]
        {
            search(part, &mut |key, _| {
                shared += if key.is_empty() { ITEM_BYTES } else { field_bytes };
                None::<()>
            });
        }
        Self { digest: hasher.finish(), own: REGISTRATION_BYTES + request_size, shared }
    }
}

impl QueryBudget {
    /// With `limit` bytes, all free.
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, shared: HashMap::new() }
    }

    /// Whether `cost` fits once `replaced` has been released.
    pub fn check(&self, cost: QueryCost, replaced: Option<QueryCost>) -> Result<(), Failure> {
        let uses = |cost: &QueryCost| self.shared.get(&cost.digest).copied().unwrap_or(0);
        let freed = replaced.map_or(0, |old| {
            old.own + if uses(&old) == 1 && old.digest != cost.digest { old.shared } else { 0 }
        });
        let needed = cost.own + if uses(&cost) == 0 { cost.shared } else { 0 };
        if self.used + needed <= self.limit.saturating_add(freed) {
            return Ok(());
        }
        let message = format!(
            "queryd has no memory left for this query, which takes {needed} bytes; shorten it, or ask \
             queryd's operator to remove other queries or to raise limits.max_total_query_size"
        );
        Err(Failure::new(Code::TooManyQueries, message))
    }

    /// Takes the memory, whether or not it fits.
    pub fn take(&mut self, cost: QueryCost) {
        let uses = self.shared.entry(cost.digest).or_default();
        self.used += cost.own + if *uses == 0 { cost.shared } else { 0 };
        *uses += 1;
    }

    /// Undoes [`Self::take`].
    pub fn release(&mut self, cost: QueryCost) {
        let Some(uses) = self.shared.get_mut(&cost.digest) else { return };
        *uses -= 1;
        self.used = self.used.saturating_sub(cost.own + if *uses == 0 { cost.shared } else { 0 });
        if *uses == 0 {
            self.shared.remove(&cost.digest);
        }
    }
}
