//! Values as bytes that compare as MongoDB compares the values.

use std::hash::{DefaultHasher, Hash, Hasher};

use bson::Decimal128;
use dispatcher_core::raw::Value;

/// Up to here, a double holds every integer.
const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;

/// MongoDB compares a value only with others of its class.
#[derive(Clone, Copy)]
enum Class {
    Null,
    Number,
    Text,
    Binary,
    ObjectId,
    Bool,
    Date,
    Timestamp,
}

/// A byte for the class, and then the value. Values that are equal to MongoDB have equal keys, and a
/// smaller value never has a greater key. Binary values are the exception, and have no order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key(Box<[u8]>);

/// How far a value can be compared without MongoDB.
pub(super) enum Comparable {
    Exact(Key),
    /// A decimal. Its key is that of the nearest double, which a different number may share.
    Rounded(Key),
    /// It is not equal to any value that has a key, nor in a range of such values.
    Unrelated,
    /// It may be equal to values with different keys.
    Unknown,
}

impl Comparable {
    pub(super) fn of(value: Value<'_>) -> Self {
        Self::Exact(match value {
            Value::Null | Value::Undefined => Key::null(),
            Value::Int32(number) => Key::number(number.into(), 0),
            Value::Int64(number) => {
                let nearest = number as f64;
                Key::number(nearest, (i128::from(number) - nearest as i128) as i16)
            }
            Value::Double(number) if number.is_nan() => return Self::Unrelated,
            Value::Double(number) => Key::number(number, 0),
            Value::Decimal(bytes) => {
                return match Decimal128::from_bytes(*bytes).to_string().parse::<f64>() {
                    Ok(number) if number.abs() < EXACT_INTEGERS => {
                        Self::Rounded(Key::number(number, 0))
                    }
                    _ => Self::Unknown,
                };
            }
            Value::Text(text) | Value::Symbol(text) => Key::new(Class::Text, &[text]),
            Value::Binary { subtype, bytes } => Key::new(Class::Binary, &[&[subtype], bytes]),
            Value::ObjectId(id) => Key::new(Class::ObjectId, &[id]),
            Value::Bool(flag) => Key::new(Class::Bool, &[&[flag.into()]]),
            Value::Date(millis) => Key::new(Class::Date, &[&(millis ^ i64::MIN).to_be_bytes()]),
            Value::Timestamp(bits) => Key::new(Class::Timestamp, &[&bits.to_be_bytes()]),
            _ => return Self::Unrelated,
        })
    }
}

impl Key {
    pub(super) fn null() -> Self {
        Self::new(Class::Null, &[])
    }

    pub(super) fn class(&self) -> u8 {
        self.0[0]
    }

    /// Whether `$lt` and `$gt` follow the order of the keys in this class.
    pub(super) fn has_order(&self) -> bool {
        ![Class::Null as u8, Class::Binary as u8].contains(&self.class())
    }

    /// The first 16 bytes, which keep the order of keys that differ there.
    pub(super) fn prefix(&self) -> u128 {
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(&self.0).for_each(|(to, from)| *to = *from);
        u128::from_be_bytes(bytes)
    }

    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    /// `remainder` is what a 64-bit integer has beyond the nearest double.
    fn number(nearest: f64, remainder: i16) -> Self {
        // Adding zero turns -0.0 into 0.0.
        let bits = (nearest + 0.0).to_bits();
        let ordered = if bits >> 63 == 0 { bits | 1 << 63 } else { !bits };
        Self::new(Class::Number, &[&ordered.to_be_bytes(), &(remainder ^ i16::MIN).to_be_bytes()])
    }

    fn new(class: Class, parts: &[&[u8]]) -> Self {
        let bytes = parts.iter().flat_map(|part| part.iter().copied());
        Self([class as u8].into_iter().chain(bytes).collect())
    }
}
