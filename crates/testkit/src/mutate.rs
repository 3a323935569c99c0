//! Seeded damage to valid input, for the tests of parsers.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Decimal128, Document, Regex, Timestamp, doc, oid::ObjectId};
use fastrand::Rng;

/// Makes awkward input. The same seed always gives the same sequence.
pub struct Mutator(Rng);

impl Mutator {
    /// Starts a sequence.
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// `original` with a few bytes changed, moved or taken out.
    pub fn bytes(&mut self, original: &[u8]) -> Vec<u8> {
        const TELLING: &[u8] =
            b"\x00\x01\x02\x03\x04\x05\x0f\x13\x7f\x80\xff{}[]\"\\$.,:-09e\xc3\xed";
        let mut bytes = original.to_vec();
        for _ in 0..self.0.usize(1..4) {
            if bytes.is_empty() {
                break;
            }
            let at = self.0.usize(..bytes.len());
            let end = (at + self.0.usize(1..16)).min(bytes.len());
            match self.0.u8(..8) {
                0 => drop(bytes.drain(at..end)),
                1 => {
                    let (copy, to) = (bytes[at..end].to_vec(), self.0.usize(..bytes.len()));
                    bytes.splice(to..to, copy);
                }
                2 | 3 => bytes[at] ^= 1 << self.0.u8(..8),
                4 => bytes[at] = self.0.u8(..),
                _ => bytes[at] = TELLING[self.0.usize(..TELLING.len())],
            }
        }
        bytes
    }

    /// A BSON document damaged like [`Self::bytes`], with its outer length and last byte right, as
    /// they are in whatever a driver passes on.
    pub fn raw_document(&mut self, original: &[u8]) -> bson::RawDocumentBuf {
        let fields = self.bytes(&original[4..original.len() - 1]);
        let length = (fields.len() as i32 + 5).to_le_bytes();
        bson::RawDocumentBuf::from_bytes([&length[..], &fields, &[0]].concat()).expect("a frame")
    }

    /// Valid BSON: `original` with a few fields, at any depth, missing or of another value.
    pub fn document(&mut self, original: &Document) -> Document {
        let mut value = Bson::Document(original.clone());
        for _ in 0..self.0.usize(1..4) {
            self.damage_within(&mut value);
        }
        value.as_document().expect("the top level stays").clone()
    }

    /// A value of any type, often at the edge of its range, nested at most `depth` further.
    pub fn value(&mut self, depth: usize) -> Bson {
        let edges = [0, 1, -1, i32::MAX.into(), u32::MAX.into(), 1 << 53, i64::MIN, i64::MAX];
        let number = match self.0.bool() {
            true => edges[self.0.usize(..edges.len())],
            false => self.0.i64(..) >> self.0.u8(..64),
        };
        match self.0.u8(..if depth == 0 { 15 } else { 19 }) {
            0 => Bson::Null,
            1 => self.0.bool().into(),
            2 => (number as i32).into(),
            3 => number.into(),
            4 => (number as f64).into(),
            5 => f64::from_bits(self.0.u64(..)).into(),
            6 | 7 => self.text().into(),
            8 => DateTime::from_millis(number).into(),
            9 => Timestamp { time: number as u32, increment: (number >> 16) as u32 }.into(),
            10 => ObjectId::from_bytes(std::array::from_fn(|_| self.0.u8(..))).into(),
            11 => {
                let length = [0, 3, 16][self.0.usize(..3)];
                let bytes = (0..length).map(|_| self.0.u8(..)).collect();
                Binary { subtype: BinarySubtype::from(self.0.u8(..6)), bytes }.into()
            }
            12 => Decimal128::from_bytes(self.0.u128(..).to_le_bytes()).into(),
            13 => {
                let [pattern, options] = ["^a\"", "im"].map(|text| text.try_into().unwrap());
                Regex { pattern, options }.into()
            }
            14 => match self.0.u8(..6) {
                0 => Bson::MinKey,
                1 => Bson::MaxKey,
                2 => Bson::Undefined,
                3 => Bson::Symbol(self.text()),
                4 => Bson::JavaScriptCode(self.text()),
                _ => doc! {}.into(),
            },
            15 | 16 => Bson::Array((0..self.0.u8(..4)).map(|_| self.value(depth - 1)).collect()),
            _ => {
                let count = self.0.u8(..4);
                let field = |_| (self.text().replace('\0', ""), self.value(depth - 1));
                Bson::Document((0..count).map(field).collect())
            }
        }
    }

    /// Text with quotes, control characters and characters of every width.
    pub fn text(&mut self) -> String {
        const AWKWARD: [char; 10] = ['"', '\\', '\0', '\n', '\x1f', '\x7f', '.', 'å', '注', '😀'];
        let length = if self.0.u8(..8) == 0 { self.0.usize(..300) } else { self.0.usize(..8) };
        let next = |_| match self.0.u8(..6) {
            0 => AWKWARD[self.0.usize(..AWKWARD.len())],
            _ => self.0.alphanumeric(),
        };
        (0..length).map(next).collect()
    }

    fn damage_within(&mut self, value: &mut Bson) {
        let child = match value {
            Bson::Document(fields) if !fields.is_empty() => {
                let key = fields.keys().nth(self.0.usize(..fields.len())).unwrap().clone();
                if self.0.u8(..5) == 0 {
                    return drop(fields.remove(key));
                }
                fields.get_mut(key).unwrap()
            }
            Bson::Array(items) if !items.is_empty() => {
                let index = self.0.usize(..items.len());
                &mut items[index]
            }
            _ => return,
        };
        if matches!(child, Bson::Document(_) | Bson::Array(_)) && self.0.u8(..4) > 0 {
            self.damage_within(child);
        } else {
            *child = self.value(2);
        }
    }
}
