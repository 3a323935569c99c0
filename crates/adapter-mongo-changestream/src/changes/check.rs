//! Tests what a feed of changes needs of its collections, and changes nothing.

use bson::{Document, RawDocumentBuf, doc, rawdoc};
use dispatcher_config::{Finding, Verdict};
use dispatcher_core::Fault;
use dispatcher_mongo_link::Cursor;

use super::ChangeSource;
use crate::options::{ChangeOptions, Filter};
use crate::stream::Stream;

const MAX_SHOWN_NAMES: usize = 10;
const SAMPLED_COLLECTIONS: usize = 50;
const SAMPLED_DOCUMENTS: i32 = 1000;

impl ChangeSource {
    pub(crate) async fn check(&self) -> Result<Vec<Finding>, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        let mut findings = Vec::new();
        if watch.collection.is_none() {
            findings.extend(self.check_collections().await?);
        }
        findings.extend(self.check_fields().await?);
        if watch.options.needs_images() {
            findings.push(self.check_images().await?);
        }
        let find = doc! { "find": "collections" };
        if link.deployment().await?.sharded
            && link
                .find_one("read a shard key", "config", find)
                .await
                .is_err_and(|it| it.is_refusal())
        {
            let detail = "the user may not read shard keys, so a snapshot's messages have no `key`";
            findings.push(
                Finding::new(Verdict::Warn, "shard key", detail)
                    .with_fix("grant the MongoDB user the action find on config.collections"),
            );
        }
        Ok(findings)
    }

    async fn check_collections(&self) -> Result<Vec<Finding>, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        let all = link.collection_names(&watch.database).await;
        let mut all = all.map_err(|error| watch.needing_privileges(error))?;
        all.sort_unstable();
        let watched =
            Vec::from_iter(all.iter().map(String::as_str).filter(|it| watch.includes(it)));
        let found = (!watched.is_empty()).then(|| format!("watches {}", listed(&watched)));
        let found = found.map(|detail| Finding::new(Verdict::Ok, "collections", detail));
        let lists = [&watch.options.collections, &watch.options.exclude_collections];
        let unmatched = lists.into_iter().flatten().flat_map(|list| list.unmatched(&all));
        let warnings = unmatched.map(|pattern| {
            Finding::new(
                Verdict::Warn,
                "collections",
                format!("{pattern:?} matches no collection yet"),
            )
            .with_fix("check its spelling; * and ? are the only wildcards")
        });
        Ok(found.into_iter().chain(warnings).collect())
    }

    /// A misspelt field would be sent though it is secret, or would hide every document.
    async fn check_fields(&self) -> Result<Vec<Finding>, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        let ChangeOptions { filter, include_fields, exclude_fields, .. } = &watch.options;
        let listed = [("include_fields", include_fields), ("exclude_fields", exclude_fields)];
        let listed = listed.into_iter().flat_map(|(key, list)| {
            list.iter().flat_map(|list| &list.paths).map(move |path| (key, path.as_str()))
        });
        let filtered = filter.iter().flat_map(Filter::document_paths).map(|path| ("filter", path));
        let (mut unseen, mut has_documents) = (Vec::from_iter(listed.chain(filtered)), false);
        let names = if unseen.is_empty() { Vec::new() } else { watch.collections(link).await? };
        for name in names.iter().take(SAMPLED_COLLECTIONS) {
            let has = async |condition: Document| {
                let pipeline = [
                    doc! { "$limit": SAMPLED_DOCUMENTS },
                    doc! { "$match": condition },
                    doc! { "$count": "count" },
                ];
                let count = doc! { "aggregate": name, "pipeline": &pipeline[..], "cursor": {} };
                let found = link.first_of("look for a field", &watch.database, count).await;
                found.map(|found| found.is_some()).map_err(|error| watch.needing_privileges(error))
            };
            has_documents |= has(Document::new()).await?;
            for (key, path) in std::mem::take(&mut unseen) {
                if !has(doc! { path: { "$exists": true } }).await? {
                    unseen.push((key, path));
                }
            }
        }
        let warnings = unseen.into_iter().filter(|_| has_documents).map(|(key, path)| {
            let detail = format!("{key} names {path:?}, which no sampled document has");
            Finding::new(Verdict::Warn, "fields", detail)
                .with_fix("check its spelling and its case")
        });
        Ok(warnings.collect())
    }

    async fn check_images(&self) -> Result<Finding, Fault> {
        let Stream { link, watch, .. } = &self.stream;
        let mut cursor = Cursor::new(link, &watch.database, "list the collections".to_owned());
        let list = rawdoc! { "listCollections": 1, "filter": { "type": "collection" } };
        let all = match cursor.read_all(list).await {
            Err(error) if error.is_refusal() => {
                let detail =
                    format!("they cannot be seen without listCollections on {}", watch.database);
                return Ok(Finding::new(Verdict::Skip, "images", detail));
            }
            all => all?,
        };
        let has_images = |listed: &&RawDocumentBuf| {
            let options = listed.get_document("options");
            let images = options.and_then(|it| it.get_document("changeStreamPreAndPostImages"));
            images.and_then(|it| it.get_bool("enabled")).unwrap_or(false)
        };
        let watched =
            all.iter().filter(|it| it.get_str("name").is_ok_and(|name| watch.includes(name)));
        let (with, without): (Vec<_>, Vec<_>) = watched.partition(has_images);
        let mut names = Vec::from_iter(without.iter().flat_map(|it| it.get_str("name")));
        names.sort_unstable();
        let command = |verb: &str, name: &str| {
            let (database, name) = (serde_json::json!(watch.database), serde_json::json!(name));
            format!(
                "db.getSiblingDB({database}).runCommand({{ {verb}: {name}, \
                 changeStreamPreAndPostImages: {{ enabled: true }} }})"
            )
        };
        Ok(match names.first() {
            Some(first) => {
                let detail = format!("changeStreamPreAndPostImages is off for {}", listed(&names));
                let others = if names.len() > 1 { ", and the same for the others" } else { "" };
                Finding::new(Verdict::Fail, "images", detail)
                    .with_fix(format!("run {} in mongosh{others}", command("collMod", first)))
            }
            None if with.is_empty() => {
                let name = watch.collection.as_deref().unwrap_or("NAME");
                Finding::new(Verdict::Warn, "images", "a new collection keeps no images by default")
                    .with_fix(format!("create it with {} in mongosh", command("create", name)))
            }
            None => {
                Finding::new(Verdict::Ok, "images", "each collection keeps pre- and post-images")
            }
        })
    }
}

fn listed(names: &[&str]) -> String {
    let (shown, hidden) = names.split_at(names.len().min(MAX_SHOWN_NAMES));
    let more =
        if hidden.is_empty() { String::new() } else { format!(" and {} more", hidden.len()) };
    format!("{}{more}", shown.join(", ").escape_debug())
}
