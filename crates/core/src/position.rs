//! Positions in a source's history.

use std::sync::Arc;

use bson::spec::BinarySubtype;
use bson::{Binary, Document, doc};
use serde::{Deserialize, Serialize};

use crate::{ClusterTime, History};

/// A place in a source's history of writes, from which a feed can resume. Everything before it has
/// been handled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Position {
    /// A source that cannot use `point` resumes at this time, inclusively. Zero means that the time
    /// is unknown.
    pub time: ClusterTime,
    /// The exact place.
    pub point: Point,
    /// The `_typeBits` that go with a change stream's token, if it has any. Without them MongoDB
    /// cannot read a token that holds an `_id` such as 0.5.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub type_bits: Option<Arc<[u8]>>,
    /// Names the history that the position belongs to, such as a replica set, where that is known.
    #[serde(default)]
    pub origin: Option<Arc<str>>,
    /// The collection and the shards within that history, and the last commits.
    #[serde(default)]
    pub history: History,
}

impl Position {
    /// A position of unknown origin.
    pub fn new(time: ClusterTime, point: Point) -> Self {
        Self { time, point, type_bits: None, origin: None, history: History::default() }
    }

    /// A position for a source that has no clock. `data` is any text from which that source can
    /// resume.
    pub fn token(data: impl Into<String>) -> Self {
        Self::new(ClusterTime::default(), Point::Token { data: data.into().into() })
    }

    /// A [`Point::Token`] as a change stream takes it.
    pub fn resume_token(&self) -> Option<Document> {
        let mut token = doc! { "_data": self.as_token()? };
        if let Some(bits) = &self.type_bits {
            token.insert(
                "_typeBits",
                Binary { subtype: BinarySubtype::Generic, bytes: bits.to_vec() },
            );
        }
        Some(token)
    }

    /// The text of a [`Point::Token`].
    pub fn as_token(&self) -> Option<&str> {
        match &self.point {
            Point::Token { data } => Some(data),
            _ => None,
        }
    }
}

/// Where a [`Position`] stands among the changes of its time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
#[non_exhaustive]
pub enum Point {
    /// Before all of them.
    Before,
    /// After the oplog entry of that time.
    Entry {
        /// The entry's election term, which tells it from one that replaced it in a rollback.
        term: Option<i64>,
    },
    /// After a resume token: a change stream's `_data`, or any text of a custom source.
    Token {
        /// Opaque to all but the source.
        data: Arc<str>,
    },
}
