//! Lists of fields to include or to exclude.

use std::collections::BTreeMap;

use bson::Document;
use dispatcher_core::raw::MAX_DEPTH;
use dispatcher_core::{Fault, Pointer};

/// Paths of fields, such as `cards.number`. A path passes through arrays, as in a projection.
#[derive(Clone, Debug)]
pub struct FieldList {
    pub(crate) paths: Vec<String>,
    pub(crate) tree: Tree,
}

/// The paths that continue from one field.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tree {
    children: BTreeMap<Vec<u8>, Tree>,
    /// Whether a path ends here.
    is_listed: bool,
}

/// How much of a field a list names.
#[derive(Clone, Copy)]
pub(crate) enum Reach<'a> {
    Whole,
    Nothing,
    Part(&'a Tree),
}

impl FieldList {
    /// Each path is in dot notation, or is a JSON Pointer. It refuses a path that would not name
    /// what its writer is likely to mean.
    pub fn new(paths: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Fault> {
        let paths = paths.into_iter().map(|path| dotted(path.as_ref()));
        Ok(Self::of_paths(paths.collect::<Result<_, _>>()?))
    }

    pub(crate) fn of_paths(paths: Vec<String>) -> Self {
        let mut tree = Tree::default();
        for path in &paths {
            let names = path.split('.');
            names
                .fold(&mut tree, |it, name| it.children.entry(name.into()).or_default())
                .is_listed = true;
        }
        Self { paths, tree }
    }

    pub(crate) fn has_id(&self) -> bool {
        self.tree.children.contains_key(&b"_id"[..])
    }

    /// The list as a projection, for MongoDB to check.
    pub(crate) fn projection(&self, includes: bool) -> Document {
        self.paths.iter().map(|path| (path.clone(), includes.into())).collect()
    }
}

impl Tree {
    /// A path also names a field whose own name has the same dots. An exclusion goes further, and
    /// takes a field called `a.b` for a part of `a`.
    pub(crate) fn reach(&self, name: &[u8], excludes: bool) -> Reach<'_> {
        let mut tree = self;
        for part in name.split(|byte| *byte == b'.') {
            if tree.is_listed {
                return if excludes { Reach::Whole } else { Reach::Nothing };
            }
            let Some(child) = tree.children.get(part) else { return Reach::Nothing };
            tree = child;
        }
        if tree.is_listed { Reach::Whole } else { Reach::Part(tree) }
    }
}

fn dotted(text: &str) -> Result<String, Fault> {
    let refuse = |cause: &str, fix: &str| Fault::config(format!("{text:?} {cause}")).with_fix(fix);
    let unfit = || {
        refuse(
            "is not a field's path",
            "write a path such as \"cards.number\"; in a variable, write a,b",
        )
    };
    let path = text.parse::<Pointer>().map_err(|_| unfit())?.names().join(".");
    let is_number = |name: &str| name.bytes().all(|byte| byte.is_ascii_digit());
    if path.split('.').any(str::is_empty)
        || path.split('.').count() > MAX_DEPTH
        || path.contains(['\0', '"', '\''])
    {
        Err(unfit())
    } else if !text.starts_with('/') && path.contains([' ', '\t', '\n', ';']) {
        let fix = format!(
            "separate fields with commas; if one field has this name, write \"/{}\"",
            path.replace('.', "/")
        );
        Err(refuse("could be several fields", &fix))
    } else if path.contains('*') {
        Err(refuse("has a wildcard", "list each field; a path passes through arrays by itself"))
    } else if path.split('.').skip(1).any(is_number) {
        let fix = "leave the number out to name the field in every element, or name its parent";
        Err(refuse("has a number, which could be an index or a field's name", fix))
    } else if ["fullDocument.", "document."].iter().any(|prefix| text.starts_with(prefix)) {
        let fix = format!(
            "start the path within the stored document; if that really has such a field, write \"/{}\"",
            path.replace('.', "/")
        );
        Err(refuse("could start at the message or at the document", &fix))
    } else {
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_could_silently_miss_its_field_is_refused() {
        for text in
            ["", "/", "a..b", "a.*", "a.0.b", "a[0]", "a.$", "'a'", "a b", "a;b", "fullDocument.a"]
        {
            assert!(FieldList::new([text]).is_err(), "{text}");
        }
        let list = FieldList::new(["a.b", "/c/d", "/fullDocument/e", "2024"]).unwrap();
        assert_eq!(list.paths, ["a.b", "c.d", "fullDocument.e", "2024"]);
    }
}
