//! Which updates can matter to a query.

use std::collections::BTreeMap;

use bson::Document;

use crate::Find;
use crate::find::includes;

/// The paths that a query reads. `None` stands for any path, here and in an update.
#[derive(Debug)]
pub(super) struct UsedPaths {
    /// Those that decide whether a document is in the result.
    selecting: Option<Vec<String>>,
    /// Those that decide only how and where it appears there.
    showing: Option<Vec<String>>,
}

/// The paths of many queries, each with the number of its uses.
#[derive(Debug, Default)]
pub(super) struct PathCounts {
    paths: BTreeMap<String, usize>,
    any: usize,
}

impl UsedPaths {
    pub(super) fn of(find: &Find) -> Self {
        let (mut selecting, mut showing) = (Vec::from_iter(find.group_by.clone()), Vec::new());
        // With a limit, the order decides which documents are left out.
        let sorting = if find.limit > 0 { &mut selecting } else { &mut showing };
        sorting.extend(find.sort.keys().cloned());
        let is_listed = find.is_count || projected(&find.projection, &mut showing).is_some();
        Self {
            selecting: filtered(&find.filter, &mut selecting).map(|()| selecting),
            showing: is_listed.then_some(showing),
        }
    }

    pub(super) fn selecting(&self) -> Option<impl Iterator<Item = &str>> {
        self.selecting.as_ref().map(|paths| paths.iter().map(String::as_str))
    }

    /// Whether the update can bring a document into the result, or take one out.
    pub(super) fn touches_selecting(&self, touched: Option<&[String]>) -> bool {
        self.selecting.as_ref().is_none_or(|used| is_touched(used, touched))
    }

    pub(super) fn are_touched(&self, touched: Option<&[String]>) -> bool {
        self.touches_selecting(touched)
            || self.showing.as_ref().is_none_or(|it| is_touched(it, touched))
    }
}

impl PathCounts {
    pub(super) fn add<'a>(&mut self, paths: Option<impl Iterator<Item = &'a str>>) {
        self.any += usize::from(paths.is_none());
        for path in paths.into_iter().flatten() {
            *self.paths.entry(path.into()).or_default() += 1;
        }
    }

    pub(super) fn remove<'a>(&mut self, paths: Option<impl Iterator<Item = &'a str>>) {
        self.any -= usize::from(paths.is_none());
        for path in paths.into_iter().flatten() {
            match self.paths.get_mut(path) {
                Some(uses) if *uses > 1 => *uses -= 1,
                _ => drop(self.paths.remove(path)),
            }
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        self.paths.keys().map(String::as_str)
    }

    pub(super) fn are_touched(&self, touched: Option<&[String]>) -> bool {
        self.any > 0 || !self.paths.is_empty() && is_touched(self.paths.keys(), touched)
    }
}

fn is_touched<'a>(used: impl IntoIterator<Item = &'a String>, touched: Option<&[String]>) -> bool {
    let mut used = used.into_iter();
    touched.is_none_or(|paths| used.any(|used| paths.iter().any(|path| overlap(used, path))))
}

fn projected(projection: &Document, paths: &mut Vec<String>) -> Option<()> {
    let mut is_inclusion = false;
    for (path, value) in projection {
        match includes(value)? {
            true => is_inclusion = true,
            false if path == "_id" => {}
            false => return None,
        }
        paths.push(path.clone());
    }
    is_inclusion.then_some(())
}

fn filtered(filter: &Document, paths: &mut Vec<String>) -> Option<()> {
    for (key, value) in filter {
        match key.as_str() {
            "$and" | "$or" | "$nor" => {
                for clause in value.as_array()? {
                    filtered(clause.as_document()?, paths)?;
                }
            }
            "$comment" => {}
            operator if operator.starts_with('$') => return None,
            _ => paths.push(key.clone()),
        }
    }
    Some(())
}

/// Whether one path is inside the other. An update names array items by index where a query may
/// not, so only the steps before an index or a positional operator are compared.
fn overlap(one: &str, other: &str) -> bool {
    let is_name = |step: &&str| !step.starts_with('$') && !step.bytes().all(|b| b.is_ascii_digit());
    let mut pairs = one.split('.').zip(other.split('.')).enumerate();
    pairs
        .find_map(|(depth, (one, other))| match depth == 0 || is_name(&one) && is_name(&other) {
            true => (one != other).then_some(false),
            false => Some(true),
        })
        .unwrap_or(true)
}
