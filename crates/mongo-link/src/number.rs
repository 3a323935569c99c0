//! Numbers whose BSON type depends on who wrote them.

use bson::Bson;

/// A whole number of any type: drivers write either size of integer, and shells and export tools
/// write doubles.
pub fn whole_number(value: &Bson) -> Option<i64> {
    match *value {
        Bson::Int32(number) => Some(number.into()),
        Bson::Double(number) if number.fract() == 0.0 => Some(number as i64),
        _ => value.as_i64(),
    }
}
