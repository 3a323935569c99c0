//! Names of databases with captures, such as `lx3_{tenant}`.

use std::collections::BTreeMap;

/// Each capture's name and value.
pub(crate) type Captures = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    prefix: String,
    /// Each capture's name, and the text that follows it.
    captures: Vec<(String, String)>,
}

impl Pattern {
    /// An error is the cause.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let mut parts = text.split('{');
        let mut pattern =
            Self { prefix: parts.next().unwrap_or_default().to_owned(), captures: Vec::new() };
        for part in parts {
            let (name, suffix) = part.split_once('}').ok_or("a { is never closed")?;
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err("a capture's name has only letters, digits and _");
            } else if pattern.captures.iter().any(|(other, _)| other == name) {
                return Err("two captures have the same name");
            } else if pattern.captures.last().is_some_and(|(_, between)| between.is_empty()) {
                return Err("two captures have no text between them");
            }
            pattern.captures.push((name.to_owned(), suffix.to_owned()));
        }
        if pattern.captures.is_empty() {
            return Err("the pattern has no capture");
        }
        if pattern.example().contains(['}', '*', '?']) {
            return Err("only captures stand for other text, and * and ? are not supported");
        }
        Ok(pattern)
    }

    /// Each capture takes at least one character. All but the last take as few as they can.
    pub(crate) fn captures(&self, database: &str) -> Option<Captures> {
        let ((last, suffix), others) = self.captures.split_last()?;
        let mut rest = database.strip_prefix(&self.prefix)?.strip_suffix(suffix)?;
        let mut captures = Captures::new();
        for (name, separator) in others {
            let first = rest.chars().next()?.len_utf8();
            let end = first + rest[first..].find(separator)?;
            captures.insert(name.clone(), rest[..end].to_owned());
            rest = &rest[end + separator.len()..];
        }
        captures.insert(last.clone(), Some(rest).filter(|rest| !rest.is_empty())?.to_owned());
        Some(captures)
    }

    /// A name that matches.
    pub(crate) fn example(&self) -> String {
        let rest = self.captures.iter().map(|(_, text)| format!("x{text}"));
        self.prefix.clone() + &String::from_iter(rest)
    }
}

/// Replaces each `{name}` of a capture. Any other placeholder, and a doubled brace, stay as they are.
pub(crate) fn fill(template: &str, captures: &Captures) -> String {
    let fill = |part: &str| {
        let replace = |text: String, (name, value): (&String, &String)| {
            text.replace(&format!("{{{name}}}"), value)
        };
        captures.iter().fold(part.to_owned(), replace)
    };
    Vec::from_iter(template.split("{{").map(fill)).join("{{")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(pattern: &str, database: &str) -> Option<Vec<String>> {
        Some(Pattern::parse(pattern).unwrap().captures(database)?.into_values().collect())
    }

    #[test]
    fn a_capture_takes_at_least_one_character() {
        assert_eq!(values("lx3_{a}", "lx3_big_co").unwrap(), ["big_co"]);
        assert_eq!(values("{a}_{b}_db", "eu_big_co_db").unwrap(), ["eu", "big_co"]);
        assert_eq!(values("{a}_{b}", "_é_x").unwrap(), ["_é", "x"]);
        for database in ["lx3_", "LX3_acme", "my_lx3_acme", "lx3_a"] {
            assert_eq!(values("lx3_{a}a", database), None, "{database}");
        }
    }

    #[test]
    fn a_pattern_that_is_unclear_is_refused() {
        for pattern in ["lx3", "lx3_*", "{a}{b}", "{a}_{a}", "{a", "a}{b}", "{}", "{a b}", "{a}*"] {
            assert!(Pattern::parse(pattern).is_err(), "{pattern}");
        }
    }

    #[test]
    fn only_captures_are_filled_in() {
        let captures = Captures::from([("t".to_owned(), "acme".to_owned())]);
        assert_eq!(
            fill("{t}.{streamId}.{{t}}.{{{t}}}", &captures),
            "acme.{streamId}.{{t}}.{{acme}}"
        );
    }
}
