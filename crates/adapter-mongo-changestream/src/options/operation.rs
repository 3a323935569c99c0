//! The kinds of write that a change stream reports.

/// A kind of write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are MongoDB's own operation types")]
pub enum Operation {
    Insert,
    Update,
    Replace,
    Delete,
}

impl Operation {
    pub(crate) const ALL: [Self; 4] = [Self::Insert, Self::Update, Self::Replace, Self::Delete];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Replace => "replace",
            Self::Delete => "delete",
        }
    }
}
