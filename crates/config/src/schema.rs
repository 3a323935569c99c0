//! The JSON Schema of a config, for editors.

use serde_json::{Value, json};

use crate::declared::{Declared, Kind};
use crate::section::{Config, NamedTables};

/// One or more numbers, each with a unit, or nothing.
const DURATION: &str = r"^\s*([0-9.]+\s*[A-Za-zµ]+\s*)*$";

impl Config {
    /// A JSON Schema (draft 7) of the declared keys. No key is required, since another layer may set
    /// it. A choice is listed in its usual spelling only.
    pub fn schema(&self, title: &str) -> Value {
        let mut root = table();
        root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
        root["title"] = title.into();
        for (path, key) in &self.declared {
            let place = path.iter().fold(&mut root, |parent, name| {
                let child = &mut parent["properties"][name];
                if child.is_null() {
                    *child = table();
                }
                child
            });
            *place = of_key(key);
        }
        for &NamedTables { parent, defaults, lists } in &self.named {
            let mut each = json!({ "$ref": format!("#/properties/{defaults}") });
            if !lists.is_empty() {
                each = table();
                let keys = root["properties"][defaults]["properties"].as_object();
                for key in keys.into_iter().flat_map(|keys| keys.keys()) {
                    let reference = format!("#/properties/{defaults}/properties/{key}");
                    each["properties"][key] = json!({ "$ref": reference });
                }
            }
            for &(key, description) in lists {
                let (kind, description) = (Kind::List, Some(description));
                each["properties"][key] = of_key(&Declared { kind, default: None, description });
            }
            root["properties"][parent] = json!({
                "type": "object",
                "description": format!("Each table here takes the keys of [{defaults}], which holds their defaults."),
                "additionalProperties": each,
            });
        }
        root
    }
}

fn table() -> Value {
    json!({ "type": "object", "additionalProperties": false })
}

fn of_key(key: &Declared) -> Value {
    // An empty text unsets a key of any kind.
    let or_unset = |schema: Value| json!({ "anyOf": [schema, { "const": "" }] });
    let mut schema = match key.kind {
        Kind::Unknown => json!({}),
        Kind::Text => json!({ "type": "string" }),
        Kind::Scalar => json!({ "type": ["string", "integer"], "minimum": 1 }),
        Kind::Boolean => or_unset(json!({ "type": "boolean" })),
        Kind::Count => or_unset(json!({ "type": "integer", "minimum": 1 })),
        Kind::Duration => json!({ "type": "string", "pattern": DURATION }),
        Kind::Choice(names) => or_unset(json!({ "enum": names })),
        Kind::Map => json!({ "type": "object", "additionalProperties": { "type": "string" } }),
        Kind::List => json!({ "type": ["string", "array"], "items": { "type": "string" } }),
    };
    if let Some(description) = key.description {
        schema["description"] = description.into();
    }
    if let Some(default) = key.default {
        let is_bare = matches!(key.kind, Kind::Boolean | Kind::Count);
        schema["default"] = default.parse().ok().filter(|_| is_bare).unwrap_or(default.into());
    }
    schema
}
