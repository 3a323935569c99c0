//! The indexes that queries are hinted to use.

use bson::{Document, doc};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Index {
    Token,
    Date,
    Stream,
    Id,
    /// No index: storage order, from the newest commit back.
    Newest,
    /// No index: storage order.
    Oldest,
}

impl Index {
    /// Those that a scan needs, and that not every collection has.
    pub(crate) const OF_TAPEWORM: [Self; 3] = [Self::Token, Self::Date, Self::Stream];

    pub(crate) fn keys(self) -> Document {
        match self {
            Self::Token => doc! { "token": 1 },
            Self::Date => doc! { "createDateTime": 1 },
            Self::Stream => doc! { "streamId": 1, "commitSequence": 1 },
            Self::Id => doc! { "_id": 1 },
            Self::Newest => doc! { "$natural": -1 },
            Self::Oldest => doc! { "$natural": 1 },
        }
    }

    /// The keys in every combination of directions, tapeworm's first. The server reads an index
    /// either way.
    pub(crate) fn key_patterns(self) -> Vec<Document> {
        let keys = self.keys();
        let pattern = |descending: usize| {
            let direction = |place: usize| if descending >> place & 1 == 1 { -1 } else { 1 };
            keys.keys()
                .enumerate()
                .map(|(place, key)| (key.clone(), direction(place).into()))
                .collect()
        };
        (0..1 << keys.len()).map(pattern).collect()
    }

    /// The name that tapeworm's index gets.
    pub(crate) fn default_name(self) -> String {
        Vec::from_iter(self.keys().keys().map(|key| format!("{key}_1"))).join("_")
    }

    /// The options with which tapeworm creates the index, as they follow its keys in mongosh.
    pub(crate) fn options(self) -> &'static str {
        match self {
            Self::Token => ", { sparse: true }",
            Self::Stream => ", { unique: true }",
            _ => "",
        }
    }
}

/// The keys of the index on these fields, in one direction.
pub(crate) fn index_keys(paths: &[String], direction: i32) -> Document {
    paths.iter().map(|path| (path.clone(), direction.into())).collect()
}
