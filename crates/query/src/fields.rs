//! Which updates can matter to a query.

use bson::Document;

use crate::find::includes;
use crate::{Change, Find};

/// The paths that a query reads, or `None` where it may read any.
#[derive(Debug, Default)]
pub(crate) struct Fields(Option<Vec<String>>);

impl Fields {
    pub(crate) fn of(find: &Find) -> Self {
        let mut paths: Vec<String> = find.sort.keys().cloned().collect();
        let known = projected(&find.projection, &mut paths).and(filtered(&find.filter, &mut paths));
        Self(known.map(|()| paths))
    }

    pub(crate) fn are_touched_by(&self, change: &Change) -> bool {
        match (&self.0, change.paths()) {
            (Some(used), Some(mut touched)) => {
                touched.any(|touched| used.iter().any(|used| overlap(used, touched)))
            }
            _ => true,
        }
    }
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
