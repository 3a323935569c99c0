//! The indexes of a tapeworm collection that queries are hinted to use.

use bson::{Document, doc};

#[derive(Clone, Copy, Debug)]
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

    /// The options with which tapeworm creates the index, as they follow its keys in mongosh.
    pub(crate) fn options(self) -> &'static str {
        match self {
            Self::Token => ", { sparse: true }",
            Self::Stream => ", { unique: true }",
            _ => "",
        }
    }
}
