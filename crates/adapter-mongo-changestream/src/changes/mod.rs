//! A source of changes, with snapshots of the documents that already exist.

mod check;
mod content;
mod known;
mod lookup;
mod matching;
mod projection;
mod snapshot;
mod source;
mod version;

pub(crate) use self::source::ChangeSource;
