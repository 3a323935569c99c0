//! A table `[discover.NAME]`, which makes a feed for each database that matches its pattern.

use std::collections::BTreeMap;
use std::fmt;

use dispatcher_config::{Config, Keys, Section};
use dispatcher_core::Fault;
use wildmatch::WildMatchPattern;

use crate::adapters::RESERVED_DATABASES;
use crate::feed::{Context, Feed};
use crate::pattern::{Captures, Pattern, fill};

pub(crate) const PARENT: &str = "discover";
pub(crate) const LISTS: &[(&str, &str)] = &[(
    "exclude",
    "The databases to leave out, by their names or by what the pattern captures. * stands for any text.",
)];
/// The keys that take captures and no other placeholder.
const PLAIN_KEYS: [&str; 3] = ["tenant", "exchange", "stream"];
const TEMPLATE_KEYS: [&str; 2] = ["routing_key", "message_type"];

/// A name in which `*` stands for any text. No name has a NUL.
pub(crate) type Wildcard = WildMatchPattern<'*', '\0'>;

pub(crate) struct Discovery {
    pub(crate) name: String,
    pattern: Pattern,
    exclude: Vec<Wildcard>,
    config: Config,
    /// The feed of a database that need not exist.
    pub(crate) example: Feed,
}

#[derive(serde::Deserialize)]
struct DiscoveryKeys {
    database: String,
    #[serde(default)]
    exclude: Vec<String>,
}

impl Keys for DiscoveryKeys {}

impl Discovery {
    pub(crate) fn read(
        name: &str,
        section: &Section,
        context: &mut Context,
    ) -> Result<Self, Fault> {
        let DiscoveryKeys { database, exclude } = section.read()?;
        let pattern = Pattern::parse(&database).map_err(|cause| {
            section.invalid("database", cause).with_fix("write a pattern such as \"lx3_{tenant}\"")
        })?;
        if name.trim().is_empty() || context.state.is_none() {
            let fix = "name the table, as in [discover.tenants], and add [state] with database = \"dispatcher\"";
            let cause = format!("[discover.{name}] needs a name, and the key state.database");
            return Err(Fault::config(cause).with_fix(fix));
        } else if section.origin("tenant") == Some("variable TENANT") {
            let refusal = section.invalid("tenant", "every discovered feed would send this tenant");
            return Err(refusal.with_fix("unset TENANT"));
        }
        let example = pattern.example();
        let captures = pattern.captures(&example).unwrap_or_default();
        let texts = section.texts();
        let has_unknown = |key: &&str| {
            texts.get(*key).is_some_and(|text| fill(text, &captures).contains(['{', '}']))
        };
        if let Some(key) = PLAIN_KEYS.into_iter().find(has_unknown) {
            let names =
                Vec::from_iter(captures.keys().map(|name| format!("{{{name}}}"))).join(", ");
            let refusal = section.invalid(key, "it has a placeholder that is not a capture");
            return Err(refusal.with_fix(format!("use only what database captures: {names}")));
        }
        let example = read_feed(name, section, (&example, &captures), false, context)?;
        context.share_publisher(&example);
        Ok(Self {
            name: name.to_owned(),
            pattern,
            exclude: exclude.iter().map(|name| Wildcard::new(name)).collect(),
            config: section.config().clone(),
            example,
        })
    }

    pub(crate) fn matches(&self, database: &str, context: &Context) -> bool {
        self.captures(database, context).is_some()
    }

    /// The feed of a database that [`matches`](Self::matches). A new one starts at its beginning.
    pub(crate) fn feed(
        &self,
        database: &str,
        is_new: bool,
        context: &Context,
    ) -> Result<Feed, Fault> {
        let mut sections = self.config.named_sections(PARENT);
        sections.retain(|(name, _)| *name == self.name);
        let found = sections.first().zip(self.captures(database, context));
        let ((name, section), captures) = found
            .ok_or_else(|| Fault::config(format!("{database:?} does not match the pattern")))?;
        if database.contains(['*', '?', '{', '}', ',']) {
            return Err(Fault::config(
                "a feed cannot read a database with any of * ? { } , in its name",
            )
            .with_fix("add the database to the key exclude"));
        }
        read_feed(name, section, (database, &captures), is_new, context)
    }

    fn captures(&self, database: &str, context: &Context) -> Option<Captures> {
        let captures = self.pattern.captures(database)?;
        let is_state = context.state.as_ref().is_some_and(|state| state.database() == database);
        let excludes = |name: &str| self.exclude.iter().any(|it| it.matches(name));
        let is_excluded = excludes(database) || captures.values().any(|value| excludes(value));
        (!is_excluded && !is_state && !RESERVED_DATABASES.contains(&database)).then_some(captures)
    }
}

pub(crate) fn feed_name(discovery: &str, database: &str) -> String {
    format!("{discovery}/{database}")
}

fn read_feed(
    name: &str,
    section: &Section,
    (database, captures): (&str, &Captures),
    is_new: bool,
    context: &Context,
) -> Result<Feed, Fault> {
    let takes_captures = |key: &str| {
        PLAIN_KEYS.contains(&key) || TEMPLATE_KEYS.contains(&key) || key.starts_with("headers.")
    };
    let templates = section.texts().into_iter().filter(|(key, _)| takes_captures(key));
    let mut texts = BTreeMap::from_iter(templates.map(|(key, text)| (key, fill(&text, captures))));
    if let Some(tenant) = captures.get("tenant") {
        texts.entry("tenant".to_owned()).or_insert_with(|| tenant.clone());
    }
    texts.extend(is_new.then(|| ("start".to_owned(), "beginning".to_owned())));
    // Excluding another database must not count as a change to this feed.
    texts.extend([
        ("database".to_owned(), database.to_owned()),
        ("exclude".to_owned(), String::new()),
    ]);
    let mut feed = section
        .with_texts(&texts, |section| Feed::read(&feed_name(name, database), section, context))?;
    feed.is_discovered = true;
    feed.excluded.extend(feed.store.collection().map(str::to_owned));
    Ok(feed)
}

impl fmt::Debug for Discovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Discovery").field("name", &self.name).finish_non_exhaustive()
    }
}
