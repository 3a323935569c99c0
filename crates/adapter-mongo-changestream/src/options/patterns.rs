//! Names of collections, with wildcards.

use bson::{Bson, Regex};
use dispatcher_core::Fault;
use wildmatch::WildMatch;

/// Names of collections, in which `*` stands for any text and `?` for any one character.
#[derive(Clone, Debug)]
pub struct Patterns(Vec<String>);

impl Patterns {
    /// It refuses what looks like a regular expression, which would silently match nothing.
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Result<Self, Fault> {
        let patterns: Vec<String> = patterns.into_iter().map(Into::into).collect();
        let is_unfit =
            |it: &&String| it.is_empty() || it.contains(['[', '^', '$', '|', '\\', '\0']);
        match patterns.iter().find(is_unfit) {
            Some(unfit) => Err(Fault::config(format!("{unfit:?} is not a collection's name"))
                .with_fix(
                    "list names, with * and ? as the only wildcards; in a variable, write a,b",
                )),
            None => Ok(Self(patterns)),
        }
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }

    /// The patterns that match none of `names`.
    pub(crate) fn unmatched<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a String> {
        self.0.iter().filter(|it| !names.iter().any(|name| WildMatch::new(it).matches(name)))
    }

    /// The operands of an `$in` that matches the same names.
    pub(crate) fn operands(&self) -> impl Iterator<Item = Bson> {
        self.0.iter().map(|pattern| {
            let regex = pattern.contains(['*', '?']).then(|| regex(pattern)).flatten();
            regex.map_or_else(|| pattern.into(), Bson::from)
        })
    }
}

fn regex(pattern: &str) -> Option<Regex> {
    let parts = pattern.chars().map(|character| match character {
        '*' => ".*".to_owned(),
        '?' => ".".to_owned(),
        mark if mark.is_ascii_punctuation() => format!("\\{mark}"),
        other => other.to_string(),
    });
    let pattern = format!("^{}\\z", parts.collect::<String>());
    Some(Regex { pattern: pattern.try_into().ok()?, options: "s".try_into().ok()? })
}
