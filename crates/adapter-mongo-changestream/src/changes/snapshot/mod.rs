//! Sends the documents that already exist, between the live changes.

mod pages;
mod placement;
mod reader;
mod schedule;

pub(super) use self::placement::find_gap;
pub(super) use self::reader::{SnapshotReader, Step};
pub(super) use self::schedule::Schedule;
