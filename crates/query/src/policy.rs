//! What may be queried.

use std::str::FromStr;
use std::time::Duration;

use bson::Bson;

use crate::find::{search, search_value};
use crate::{Code, Failure, Find, Namespace, Query, request};

const SERVER_DATABASES: [&str; 3] = ["admin", "local", "config"];
const JAVASCRIPT: [&str; 3] = ["$where", "$function", "$accumulator"];
const VOLATILE_OPERATORS: [&str; 5] =
    ["$rand", "$sampleRate", "$currentDate", "$createUUID", "$createObjectId"];
const VOLATILE_VARIABLES: [&str; 3] = ["$$NOW", "$$CLUSTER_TIME", "$$USER_ROLES"];

/// Limits on the work and memory that clients can cause. Start from `Limits::default()` and set the
/// fields that differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most registered queries; 10,000 by default.
    pub max_queries: usize,
    /// The longest request in bytes; 64 KiB by default.
    pub max_request_size: usize,
    /// The largest result, in bytes of JSON; 4 MiB by default.
    pub max_result_size: usize,
    /// The memory for all queries together, apart from their results, in bytes; 64 MiB by default.
    pub max_total_query_size: usize,
    /// The memory for the results of all queries together, in bytes; 128 MiB by default.
    pub max_total_result_size: usize,
    /// How long MongoDB may work on one run; 5 s by default.
    pub max_run_time: Duration,
}

/// Namespaces that may be queried, parsed from `database.collection`. In either part a `*` stands
/// for any text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(Namespace);

/// A text that is not a [`Pattern`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not of the form database.collection, as in shop.orders or shop.*")]
pub struct PatternError(String);

/// Accepts or refuses requests, with the checks that need no server.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The namespaces that clients may query.
    pub allowed: Vec<Pattern>,
    /// The namespaces that are refused even if `allowed` matches them.
    pub reserved: Vec<Namespace>,
    /// The limits on requests and results.
    pub limits: Limits,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_queries: 10_000,
            max_request_size: 64 << 10,
            max_result_size: 4 << 20,
            max_total_query_size: 64 << 20,
            max_total_result_size: 128 << 20,
            max_run_time: Duration::from_secs(5),
        }
    }
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        match text.split_once('.') {
            Some((database, collection)) if !database.is_empty() && !collection.is_empty() => {
                Ok(Self(Namespace { database: database.into(), collection: collection.into() }))
            }
            _ => Err(PatternError(text.into())),
        }
    }
}

impl Pattern {
    /// Its two parts as they were written, with any `*`.
    pub fn as_namespace(&self) -> &Namespace {
        &self.0
    }

    /// Whether its first part matches this database's name.
    pub fn matches_database(&self, database: &str) -> bool {
        matches(&self.0.database, database)
    }

    /// Whether both of its parts match.
    pub fn matches(&self, namespace: &Namespace) -> bool {
        self.matches_database(&namespace.database)
            && matches(&self.0.collection, &namespace.collection)
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Policy {
    /// The query that a request asks for, if it may be registered.
    pub fn admit(&self, body: &[u8]) -> Result<Query, Failure> {
        let query = self.parse(body)?;
        self.check_namespace(&query.find.namespace)?;
        match forbidden(&query.find) {
            Some(why) => Err(Failure::new(Code::OperatorNotAllowed, why)),
            None => Ok(query),
        }
    }

    /// The query that a request asks for, whether or not it is allowed.
    pub fn parse(&self, body: &[u8]) -> Result<Query, Failure> {
        let (size, limit) = (body.len(), self.limits.max_request_size);
        if size > limit {
            let message = format!(
                "the request has {size} bytes, and the limit is {limit}; shorten it, or \
                 ask queryd's operator to raise limits.max_request_size"
            );
            return Err(Failure::new(Code::RequestTooLarge, message));
        }
        request::parse(body)
    }

    /// A regular expression, for MongoDB, that matches the database's allowed collections.
    pub fn collections_regex(&self, database: &str) -> String {
        let translate = |character: char| match character {
            '*' => ".*".to_owned(),
            _ if character.is_ascii_punctuation() => format!("\\{character}"),
            _ => character.to_string(),
        };
        let patterns = self.allowed.iter().filter(|Pattern(to)| matches(&to.database, database));
        let choices: Vec<String> =
            patterns.map(|Pattern(to)| to.collection.chars().map(translate).collect()).collect();
        format!(r"(?s)\A(?:{})\z", choices.join("|"))
    }

    /// Refuses a namespace that is internal, or that no pattern allows.
    pub fn check_namespace(&self, namespace: &Namespace) -> Result<(), Failure> {
        let Namespace { database, collection } = namespace;
        let why = if SERVER_DATABASES.iter().any(|name| name.eq_ignore_ascii_case(database))
            || collection.starts_with("system.")
            || self.reserved.contains(namespace)
        {
            "is internal, and can never be queried"
        } else if !self.allowed.iter().any(|pattern| pattern.matches(namespace)) {
            "is not among the namespaces that queryd allows; its operator can add it with --allow"
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::NamespaceNotAllowed, format!("{namespace} {why}")))
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, pattern)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let rest = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest, part| str::split_once(rest, part).map(|(_, after)| after);
    rest.and_then(|rest| middle.split('*').try_fold(rest, after)).is_some()
}

fn forbidden(find: &Find) -> Option<String> {
    // Outside an expression, "$$NOW" is just a string.
    let mut in_filter = |key: &str, value: &Bson| match key {
        "$expr" => search_value(key, value, &mut in_expression),
        _ => operator(key),
    };
    search(&find.filter, &mut in_filter).or_else(|| search(&find.projection, &mut in_expression))
}

fn in_expression(key: &str, value: &Bson) -> Option<String> {
    let variable = value.as_str().and_then(|text| text.split('.').next());
    operator(key).or(variable.filter(|name| VOLATILE_VARIABLES.contains(name)).map(volatile))
}

fn operator(key: &str) -> Option<String> {
    if JAVASCRIPT.contains(&key) {
        return Some(format!("{key} runs JavaScript on the server; use other operators or $expr"));
    }
    // Some of these run JavaScript too, and each release of the server adds more.
    if key.starts_with("$_") {
        return Some(format!("{key} is internal to MongoDB; use a documented operator"));
    }
    VOLATILE_OPERATORS.contains(&key).then(|| volatile(key))
}

fn volatile(name: &str) -> String {
    format!("{name} can change the result without a write; put a fixed value in its place")
}
