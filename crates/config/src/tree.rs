//! Paths and values in the `config` crate's tree.

use config::{Map, Source, Value, ValueKind};

use crate::mask::mask;

/// The parts of a dotted key.
pub(crate) type Path = Vec<String>;

pub(crate) fn split(key: &str) -> Path {
    key.split('.').filter(|part| !part.is_empty()).map(str::to_owned).collect()
}

/// The key as TOML spells it.
pub(crate) fn dotted(path: &[String]) -> String {
    let is_bare = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let spell =
        |part: &String| if is_bare(part) { part.clone() } else { format!("{:?}", mask(part)) };
    path.iter().map(spell).collect::<Vec<_>>().join(".")
}

/// The form in which names that differ only in case, `-` and `_` are equal.
pub(crate) fn fold(name: &str) -> String {
    name.chars().filter(|c| !matches!(c, '-' | '_')).flat_map(char::to_lowercase).collect()
}

pub(crate) fn table(value: &Value) -> Option<&Map<String, Value>> {
    if let ValueKind::Table(table) = &value.kind { Some(table) } else { None }
}

pub(crate) fn get<'a>(root: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(root, |value, name| table(value)?.get(name))
}

/// Puts `value` at `path`, above whatever is there.
pub(crate) fn set(root: &mut Value, path: &[String], value: Value) {
    let mut layer = config::Config::default();
    layer.cache = path.iter().rfold(value, |inner, name| Map::from([(name.clone(), inner)]).into());
    // This fails only for a layer that is not a table.
    let _ = layer.collect_to(root);
}

/// The values and the empty tables, sorted by key.
pub(crate) fn leaves(parent: &[String], members: &Map<String, Value>) -> Vec<(Path, Value)> {
    let mut all = Vec::new();
    for (name, value) in members {
        let path = [parent, std::slice::from_ref(name)].concat();
        match table(value) {
            Some(inner) if !inner.is_empty() => all.extend(leaves(&path, inner)),
            _ => all.push((path, value.clone())),
        }
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

/// The value as it was written, without the space around it. A list's items are joined by commas.
pub(crate) fn text(value: &Value) -> String {
    match &value.kind {
        ValueKind::String(text) => text.trim_matches(is_blank).to_owned(),
        ValueKind::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        ValueKind::Table(_) => "{…}".to_owned(),
        // `1.000` may mean a thousand, so it must not pass as the whole number 1.
        ValueKind::Float(number) => format!("{number:?}"),
        other => other.to_string(),
    }
}

/// The [`text`] with its secrets hidden.
pub(crate) fn masked(value: &Value) -> String {
    match &value.kind {
        ValueKind::Array(items) => items.iter().map(masked).collect::<Vec<_>>().join(", "),
        _ => mask(&text(value)),
    }
}

/// White space, and the invisible characters that come along when text is pasted.
pub(crate) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}')
}
