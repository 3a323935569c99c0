//! The values that a JSON body cannot hold, as the text of one header.

use super::output::Output;
use super::{JsonStyle, node, write_json};
use crate::raw::{MAX_DEPTH, Value};

/// The most that the header's text takes.
const MAX_BYTES: usize = 1024;
/// What `{"count":…,"paths":[]}` takes at most.
const SUMMARY_BYTES: usize = 42;

/// The values that a body has lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LostValues {
    /// A JSON object from each value's JSON Pointer to the value in Extended JSON.
    All(String),
    /// For when that is over 1 KiB: an object with their `count`, and the first `paths`.
    Summary(String),
}

/// Lists what `style` loses of `value`, which the body has at the JSON Pointer `root`.
pub fn lost_values(value: Value<'_>, style: JsonStyle, root: &str) -> LostValues {
    let mut search = Search { style, path: root.into(), ..Search::default() };
    search.visit(value, 0);
    let Search { count, members, paths, .. } = search;
    if members.len() + 2 <= MAX_BYTES {
        LostValues::All(format!("{{{}}}", String::from_utf8_lossy(&members)))
    } else {
        let paths = String::from_utf8_lossy(&paths);
        LostValues::Summary(format!(r#"{{"count":{count},"paths":[{paths}]}}"#))
    }
}

#[derive(Default)]
struct Search {
    style: JsonStyle,
    path: Vec<u8>,
    count: usize,
    /// It stops growing once it is over the limit.
    members: Vec<u8>,
    paths: Vec<u8>,
    is_out_of_room: bool,
}

impl Search {
    fn visit(&mut self, value: Value<'_>, depth: usize) {
        match value {
            Value::Document(fields) | Value::Array(fields) if depth < MAX_DEPTH => {
                let parent = self.path.len();
                for (index, (key, inner)) in fields.flatten().enumerate() {
                    self.path.push(b'/');
                    match value {
                        Value::Array(_) => self.path.integer(index),
                        _ => self.push_key(key),
                    }
                    self.visit(inner, depth + 1);
                    self.path.truncate(parent);
                }
            }
            Value::CodeWithScope { scope, .. } => {
                let parent = self.path.len();
                self.path.raw(if self.style == JsonStyle::Extended { "/$scope" } else { "/scope" });
                self.visit(Value::Document(scope), depth);
                self.path.truncate(parent);
            }
            // No JSON string holds these bytes.
            Value::Text(bytes) if str::from_utf8(bytes).is_err() => {
                self.note(Value::Binary { subtype: 0, bytes });
            }
            _ if self.style != JsonStyle::Extended && node::loses(value) => self.note(value),
            _ => {}
        }
    }

    fn push_key(&mut self, key: &[u8]) {
        for byte in key {
            match byte {
                b'~' => self.path.raw("~0"),
                b'/' => self.path.raw("~1"),
                _ => self.path.push(*byte),
            }
        }
    }

    fn note(&mut self, value: Value<'_>) {
        self.count += 1;
        let separator = if self.count == 1 { "" } else { "," };
        if self.members.len() <= MAX_BYTES {
            self.members.wrapped(separator, |out| out.string(&self.path), ":");
            // Only a document or an array can fail.
            let _ = write_json(&mut self.members, value, JsonStyle::Extended);
        }
        if !self.is_out_of_room {
            let before = self.paths.len();
            self.paths.wrapped(separator, |out| out.string(&self.path), "");
            self.is_out_of_room = self.paths.len() + SUMMARY_BYTES > MAX_BYTES;
            if self.is_out_of_room {
                self.paths.truncate(before);
            }
        }
    }
}
