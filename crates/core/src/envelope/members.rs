//! Appends members to the JSON object of an envelope.

use bson::DateTime;

use crate::json::output::{LAST_MILLIS_OF_9999, Output};

/// Starts a member that is not the first of its object.
pub(super) fn member<'a>(out: &'a mut Vec<u8>, name: &str) -> &'a mut Vec<u8> {
    out.wrapped(",", |out| out.string(name), ":");
    out
}

/// Leaves out a time that a reader would refuse, and with it the whole message.
pub(super) fn time_member(out: &mut Vec<u8>, name: &str, time: Option<DateTime>) {
    const FIRST_MILLIS_OF_YEAR_1: i64 = -62_135_596_800_000;
    if let Some(millis @ FIRST_MILLIS_OF_YEAR_1..=LAST_MILLIS_OF_9999) =
        time.map(DateTime::timestamp_millis)
    {
        member(out, name).date(millis, true);
    }
}

/// Ends the object with the payload.
pub(super) fn close_with(mut out: Vec<u8>, name: &str, payload: &[u8]) -> Vec<u8> {
    member(&mut out, name).extend_from_slice(payload);
    out.push(b'}');
    out
}
