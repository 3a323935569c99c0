//! The reply to a write that is sent as a raw command.

use bson::Document;
use mongodb::error::{ErrorKind, Result, WriteFailure};

/// A raw write command reports success even where a statement failed, so its reply must be checked.
pub fn check_write_errors(reply: Document) -> Result<Document> {
    let Some(first) = reply.get_array("writeErrors").ok().and_then(|errors| errors.first()) else {
        return Ok(reply);
    };
    let error = bson::deserialize_from_bson(first.clone())?;
    Err(ErrorKind::Write(WriteFailure::WriteError(error)).into())
}
