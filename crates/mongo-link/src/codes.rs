//! The server's error codes that more than one module looks for, as
//! [`LinkError::code`](crate::LinkError::code) gives them.

/// The user lacks a privilege, or has not logged in.
pub const UNAUTHORIZED: i32 = 13;
/// The database or the collection does not exist.
pub const NAMESPACE_NOT_FOUND: i32 = 26;
/// The command ran for longer than its `maxTimeMS`.
pub const MAX_TIME_EXPIRED: i32 = 50;
/// The oplog has removed entries that the cursor had yet to read.
pub const CURSOR_OVERTAKEN: i32 = 136;
/// A change stream cannot go on, as when its resume token is not found.
pub const CHANGE_STREAM_FATAL: i32 = 280;
/// The oplog no longer reaches back to where a change stream would start.
pub const HISTORY_LOST: i32 = 286;
/// Atlas gives this one code to all errors of its own, so only their texts tell them apart.
pub(crate) const ATLAS_ERROR: i32 = 8000;
/// A document or a change event is over the limit of BSON.
pub const DOCUMENT_TOO_LARGE: i32 = 10334;
/// A unique index refuses the write.
pub const DUPLICATE_KEY: i32 = 11000;

/// With any of these, a change stream cannot go on from its position.
pub(crate) const POSITION_LOST: [i32; 4] =
    [HISTORY_LOST, CHANGE_STREAM_FATAL, CURSOR_OVERTAKEN, DOCUMENT_TOO_LARGE];
