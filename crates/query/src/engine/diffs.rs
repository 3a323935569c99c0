//! Works a difference out once for all clients of a query.

use std::sync::{Arc, Weak};

use super::work::Answer;
use crate::reply::Diff;
use crate::{Failure, Rows};

/// Keeps the last difference. The replies of a query's clients fall due together, so one is enough.
#[derive(Debug)]
pub(super) struct Diffs {
    max_reply_size: usize,
    between: [Weak<Result<Rows, Failure>>; 2],
    last: Option<Diff>,
}

impl Diffs {
    pub(super) fn new(max_reply_size: usize) -> Self {
        Self { max_reply_size, between: Default::default(), last: None }
    }

    /// `None` if whole results must be sent instead.
    pub(super) fn reply(
        &mut self,
        name: &str,
        sequence: i64,
        answers: [&Answer; 2],
        is_ordered: bool,
    ) -> Option<Vec<u8>> {
        let [Ok(old), Ok(new)] = answers.map(|answer| &**answer) else { return None };
        let between = answers.map(Arc::downgrade);
        if !between.iter().zip(&self.between).all(|(one, other)| one.ptr_eq(other)) {
            (self.between, self.last) = (between, Diff::between(old, new, is_ordered));
        }
        let body = self.last.as_ref()?.reply(name, sequence);
        (body.len() <= self.max_reply_size).then_some(body)
    }
}
