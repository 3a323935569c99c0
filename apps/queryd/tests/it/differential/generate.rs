//! Random queries, documents and writes.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, Timestamp, bson, doc};
use dispatcher_query::{Mode, Query};
use fastrand::Rng;
use mongodb::options::UpdateModifications;

const TWO_TO_THE_53: i64 = 1 << 53;
const PATHS: [&str; 9] = ["a", "a", "b", "a.x", "a.x", "a.x.y", "a.0", "a.0.x", "b.x"];

#[derive(Debug)]
pub(super) enum Write {
    Insert(Document),
    Update(Bson, UpdateModifications),
    Replace(Bson, Document),
    Delete(Bson),
}

/// Draws from a few values that are equal or close, so that filters and documents often meet.
pub(super) struct Generator {
    pub(super) random: Rng,
    scalars: Vec<Bson>,
    ids: Vec<Bson>,
    /// The percentage of values that are arrays or documents.
    nesting: u8,
}

impl Generator {
    pub(super) fn new(seed: u64, round: usize) -> Self {
        let (mut random, families) = (Rng::with_seed(seed), families());
        let mut scalars = random.choose_multiple(families[round % families.len()].clone(), 8);
        scalars.extend(random.choose_multiple(families.concat(), 1));
        scalars.push(Bson::Null);
        let mut ids = random.choose_multiple(ids(), 8);
        ids.extend(scalars[..3].iter().filter(|id| **id != Bson::Undefined).cloned());
        let nesting = [15, 35, 55][random.usize(..3)];
        Self { random, scalars, ids, nesting }
    }

    pub(super) fn query(&mut self, name: String, database: &str, collection: &str) -> Query {
        let query = Query::new(name, database, collection).filter(self.filter(2)).number_long();
        match self.random.u8(..10) {
            0 => return query.mode(Mode::Count),
            1 => return query.group_by(self.pick(&["a", "b", "a.x", "rank"])),
            _ => {}
        }
        let (path, direction) = (self.path(), self.pick(&[1, -1]));
        let sorts = [doc! {}, doc! { "rank": direction }, doc! { path: direction }];
        let projections = [
            doc! {},
            doc! {},
            doc! { "_id": 1 },
            doc! { "note": 1 },
            doc! { "a.x": 1, "rank": 1 },
            doc! { "note": 0 },
            doc! { "_id": 0 },
            doc! { "_id": 0, "b": 1 },
            doc! { "_id": "$rank", "note": 1 },
            doc! { "_id.k": 1, "b": 1 },
            doc! { "a": { "$slice": 1 } },
            doc! { "alias": "$b" },
        ];
        // The last ones make many writes run the query, whatever its filter.
        let projections = &projections[..self.pick(&[8, 8, 12])];
        query
            .sort(self.pick(&sorts))
            .limit(self.pick(&[0, 0, 1, 2, 3]))
            .projection(self.pick(projections))
    }

    pub(super) fn write(&mut self) -> Write {
        let id = self.id();
        match self.random.u8(..20) {
            0..4 => Write::Insert(self.document(id)),
            4..7 => Write::Delete(id),
            7..10 => Write::Replace(id.clone(), self.document(id)),
            10..12 => Write::Update(id, self.pipeline().into()),
            _ => Write::Update(id, self.update().into()),
        }
    }

    pub(super) fn id(&mut self) -> Bson {
        self.ids[self.random.usize(..self.ids.len())].clone()
    }

    pub(super) fn document(&mut self, id: Bson) -> Document {
        let mut document = doc! { "_id": id, "rank": self.random.i32(0..4) };
        for field in ["a", "b", "note"] {
            if self.random.u8(..6) > 0 {
                document.insert(field, self.value(3));
            }
        }
        // An event leaves out a document of this size.
        if self.random.u8(..60) == 0 {
            document.insert("padding", "x".repeat(66_000));
        }
        document
    }

    fn update(&mut self) -> Document {
        let (path, value) = (self.path(), self.value(2));
        match self.random.u8(..16) {
            0..5 => doc! { "$set": { path: value } },
            5 => doc! { "$set": { "a": value, "b": self.value(2) } },
            6 => doc! { "$set": { self.pick(&["a.1", "a.3", "a.1.x", "a.x.0", "a.y"]): value } },
            7 => doc! { "$set": { self.pick(&["note", "a.$[]", "a.$[].x"]): value } },
            8 | 9 => doc! { "$set": { "rank": self.random.i32(0..4) } },
            10 => doc! { "$unset": { path: 1 } },
            11 => doc! { "$unset": { "a": 1 }, "$set": { "b": value } },
            12 | 13 => doc! { "$push": { path: value } },
            14 => doc! { "$pop": { path: self.pick(&[1, -1]) } },
            _ => doc! { "$rename": { self.pick(&["a", "b", "note", "a.x"]): path } },
        }
    }

    fn pipeline(&mut self) -> Vec<Document> {
        let field = self.pick(&["a", "b", "a.x"]);
        let stages = [
            doc! { "$set": { field: { "$literal": self.value(2) } } },
            doc! { "$set": { "a": "$b", "b": "$a" } },
            doc! { "$set": { "a": { "$slice": ["$a", self.random.i32(0..2)] } } },
            doc! { "$set": { "a": ["$a"] } },
            doc! { "$unset": field },
            doc! { "$replaceWith": { "$mergeObjects": [{ "_id": "$_id", "b": 0 }, "$$ROOT"] } },
        ];
        vec![self.pick(&stages)]
    }

    fn filter(&mut self, depth: u8) -> Document {
        let mut filter = Document::new();
        for _ in 0..self.pick(&[1, 1, 1, 2]) {
            match self.random.u8(..24) {
                0..6 if depth > 0 => {
                    let operator = self.pick(&["$and", "$and", "$or", "$or", "$or", "$nor"]);
                    let branches = (0..self.random.u8(1..4)).map(|_| self.filter(depth - 1));
                    filter.insert(operator, Vec::from_iter(branches))
                }
                6 => {
                    let id = self.id();
                    filter.insert("_id", doc! { self.pick(&["$eq", "$gte", "$lt"]): id })
                }
                7 if self.random.bool() => filter.insert("$expr", doc! { "$lt": ["$a", "$b"] }),
                _ => filter.insert(self.path(), self.condition()),
            };
        }
        filter
    }

    fn condition(&mut self) -> Bson {
        let (one, other) = (self.operand(), self.operand());
        let (above, below) = (self.pick(&["$gt", "$gte"]), self.pick(&["$lt", "$lte"]));
        match self.random.u8(..20) {
            0..4 => one,
            4 | 5 => bson!({ "$eq": one }),
            6..8 => bson!({ "$in": [one, other] }),
            8 => bson!({ self.pick(&["$in", "$all"]): vec![one; self.random.usize(..2)] }),
            9 => bson!({ "$all": [one, other] }),
            10..12 => bson!({ above: one }),
            12..14 => bson!({ below: one }),
            14..16 => bson!({ above: one, below: other }),
            16 => bson!({ "$ne": one, above: other }),
            _ => self.pick(&[
                bson!({ "$ne": &one }),
                bson!({ "$nin": [&one, &other] }),
                bson!({ "$not": { above: &one } }),
                bson!({ "$exists": false }),
                bson!({ "$size": 1 }),
                bson!({ "$type": "number" }),
                bson!({ "$elemMatch": { below: &one } }),
                bson!({ "$all": [{ "$elemMatch": { "x": &one } }] }),
                bson!({ "$in": [&one, regex()] }),
                regex(),
            ]),
        }
    }

    fn operand(&mut self) -> Bson {
        let scalar = match self.scalar() {
            // MongoDB refuses to compare with it.
            Bson::Undefined => Bson::Null,
            scalar => scalar,
        };
        match self.random.u8(..30) {
            0 => bson!([]),
            1 => bson!([scalar]),
            2 => bson!({ "x": scalar }),
            _ => scalar,
        }
    }

    fn value(&mut self, depth: u8) -> Bson {
        // Its items can lie on both sides of a range.
        if depth > 1 && self.random.u8(..6) == 0 {
            return (0..3).map(|_| self.scalar()).collect();
        }
        if depth == 0 || self.random.u8(..100) >= self.nesting {
            return self.scalar();
        }
        match self.random.u8(..5) {
            0 | 1 => (0..self.random.u8(..4)).map(|_| self.value(depth - 1)).collect(),
            2 => (0..self.random.u8(1..3)).map(|_| self.subdocument(depth - 1)).collect(),
            _ => self.subdocument(depth - 1),
        }
    }

    fn subdocument(&mut self, depth: u8) -> Bson {
        let keys: &[&str] = self.pick(&[&["x"][..], &["x"], &["x", "y"], &["y"], &["0"], &[]]);
        Document::from_iter(keys.iter().map(|key| (key.to_string(), self.value(depth)))).into()
    }

    fn scalar(&mut self) -> Bson {
        self.scalars[self.random.usize(..self.scalars.len())].clone()
    }

    fn path(&mut self) -> &'static str {
        self.pick(if self.nesting < 20 { &PATHS[..4] } else { &PATHS })
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }
}

/// Sets of values that a comparison could mistake for each other, or wrongly tell apart.
pub(super) fn families() -> Vec<Vec<Bson>> {
    let numbers = |integers: &[i64], doubles: &[f64], decimals: &str| {
        let narrow = integers.iter().filter_map(|n| i32::try_from(*n).ok()).map(Bson::from);
        let wide = integers.iter().map(Bson::from).chain(doubles.iter().map(Bson::from));
        Vec::from_iter(narrow.chain(wide).chain(decimals.split(' ').map(decimal)))
    };
    let limit = TWO_TO_THE_53;
    let texts = ["", "a", "A", "á", "ab", "B", "a\0b", "10", "9"].map(Bson::from);
    let long_texts = ["a", "b"].map(|end| Bson::from("a".repeat(300) + end));
    let symbols = ["a", "B"].map(|text| Bson::Symbol(text.into()));
    let dates = [-1, 0, 1].map(|millis| DateTime::from_millis(millis).into());
    let timestamps = [(1, 2), (2, 1), (u32::MAX, 1)]
        .map(|(time, increment)| Timestamp { time, increment }.into());
    let object_ids = [1, 200].map(|byte| ObjectId::from_bytes([byte; 12]).into());
    vec![
        numbers(&[0, 1], &[0.0, -0.0, 1.0, 1.5], "-0.00 1.0 1.5"),
        numbers(
            &[limit - 1, limit, limit + 1, limit + 2],
            &[limit as f64, (limit + 2) as f64],
            "9007199254740992 9007199254740993 9007199254740992.5 9007199254740991.9",
        ),
        [&texts[..], &long_texts, &symbols].concat(),
        vec![
            Bson::Undefined,
            Bson::Undefined,
            Bson::MinKey,
            Bson::MaxKey,
            true.into(),
            false.into(),
        ],
        numbers(
            &[1],
            &[0.1, 0.1_f64.next_up(), -0.1],
            "0.1 -0.1 0.1000000000000000055511151231257827 0.100000000000000006 \
             1.000000000000000000000000000000001 0.9999999999999999999999999999999999",
        ),
        [&dates[..], &timestamps, &object_ids].concat(),
        numbers(
            &[i64::MAX, i64::MAX - 1, i64::MIN],
            &[i64::MAX as f64, i64::MIN as f64, f64::MAX, f64::INFINITY],
            "9223372036854775807 1E+400 Infinity",
        ),
        numbers(&[0], &[f64::NAN, f64::NEG_INFINITY, 5e-324], "NaN -Infinity 1E-400 -1E-400"),
        vec![
            binary(BinarySubtype::Generic, &[]),
            binary(BinarySubtype::Generic, &[9]),
            binary(BinarySubtype::Generic, &[1, 1]),
            binary(BinarySubtype::Generic, &[7; 16]),
            binary(BinarySubtype::Uuid, &[7; 16]),
            binary(BinarySubtype::Uuid, &[200; 16]),
            binary(BinarySubtype::BinaryOld, &[9]),
            binary(BinarySubtype::UserDefined(0x80), &[1]),
        ],
    ]
}

/// Some are equal to MongoDB, so that an id comes back in another type.
fn ids() -> Vec<Bson> {
    vec![
        1.into(),
        1_i64.into(),
        1.0.into(),
        decimal("1.00"),
        2.into(),
        2.5.into(),
        (TWO_TO_THE_53 + 1).into(),
        "k".into(),
        "K".into(),
        Bson::Symbol("k".into()),
        "k".repeat(1100).into(),
        ObjectId::from_bytes([3; 12]).into(),
        DateTime::from_millis(5).into(),
        binary(BinarySubtype::Uuid, &[3; 16]),
        bson!({ "k": 1 }),
        bson!({ "k": 1_i64 }),
        bson!({ "k": 1, "l": [2.0] }),
        Bson::Null,
    ]
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

fn binary(subtype: BinarySubtype, bytes: &[u8]) -> Bson {
    Binary { subtype, bytes: bytes.into() }.into()
}

fn regex() -> Bson {
    Bson::try_from(serde_json::json!({ "$regularExpression": { "pattern": "^a", "options": "" } }))
        .unwrap()
}
