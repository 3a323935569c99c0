//! JSON and envelopes, checked against Node's output, the `bson` crate and the specifications.

mod envelopes;
mod extended;
mod hostile;
mod node;

use bson::{Bson, RawDocumentBuf, doc};
use dispatcher_core::json::{JsonStyle, to_json};

const NODE_ROWS: &str = include_str!("../../data/node-json.jsonl");
const COMMIT_ROWS: &str = include_str!("../../data/tapeworm-commits.jsonl");
const STYLES: [JsonStyle; 2] = [JsonStyle::Node, JsonStyle::Extended];

/// A document, and the JSON that Node makes of it.
struct Row {
    name: String,
    document: RawDocumentBuf,
    json: String,
}

fn rows(file: &str) -> Vec<Row> {
    let row = |line| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let [name, bson, json] = ["name", "bson", "json"].map(|key| row[key].as_str().unwrap());
        let document = RawDocumentBuf::from_bytes(hex::decode(bson).unwrap()).unwrap();
        Row { name: name.into(), document, json: json.into() }
    };
    file.lines().map(row).collect()
}

/// The JSON of one value.
fn written(value: impl Into<Bson>, style: JsonStyle) -> String {
    let document = RawDocumentBuf::try_from(&doc! { "v": [value.into()] }).unwrap();
    let json = String::from_utf8(to_json(&document, style).unwrap()).unwrap();
    json[r#"{"v":["#.len()..json.len() - "]}".len()].to_owned()
}

/// A document of the given fields, which need not be valid.
fn framed(fields: &[u8]) -> RawDocumentBuf {
    let length = (fields.len() as i32 + 5).to_le_bytes();
    RawDocumentBuf::from_bytes([&length[..], fields, &[0]].concat()).unwrap()
}
