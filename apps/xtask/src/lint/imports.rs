//! Finds source files that import each other in a circle.
//!
//! A file depends on the file that defines each item that it imports or names by a path. A `mod`
//! declaration, a re-export or a doc link alone is no dependency.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree, Visibility};

use super::modules::{self, Module};

/// The name under which a glob import is listed.
const GLOB: &str = "*";

/// Describes each circle of the crate whose root is the file `root`, with the imports that form it.
pub(super) fn circles(root: &Path) -> Result<Vec<String>> {
    let modules = modules::load(root)?;
    let resolver = Resolver(modules.iter().map(|module| (&module.path[..], module)).collect());
    let mut graph = Graph::new();
    for module in &modules {
        let mut mentions = Mentions::default();
        module.items.iter().for_each(|item| mentions.visit_item(item));
        for path in mentions.0 {
            if let Some(Target::Item(file)) = resolver.resolve(module, &path, &mut HashSet::new())
                && file != module.file
            {
                graph.entry((&module.file, file)).or_insert_with(|| path.join("::"));
            }
        }
    }
    let folder = root.parent().unwrap_or(root);
    let name = |file: &Path| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    // An import is in a circle if its target leads back. The files of one circle reach the same files.
    let mut circles = BTreeMap::<_, String>::new();
    for ((from, to), path) in &graph {
        let reached = reachable(&graph, to);
        if reached.contains(from) {
            let line = format!("\n  {} -> {} ({path})", name(from), name(to));
            circles.entry(reached).or_default().push_str(&line);
        }
    }
    let describe = |lines| format!("an import circle in {}:{lines}", folder.display());
    Ok(circles.into_values().map(describe).collect())
}

/// For each file and each file that it depends on, the first path that makes it so.
type Graph<'a> = BTreeMap<(&'a Path, &'a Path), String>;

/// `start`, and each file that it depends on directly or through other files.
fn reachable<'a>(graph: &Graph<'a>, start: &'a Path) -> BTreeSet<&'a Path> {
    let (mut reached, mut unvisited) = (BTreeSet::new(), vec![start]);
    while let Some(file) = unvisited.pop() {
        if reached.insert(file) {
            unvisited.extend(graph.keys().filter(|(from, _)| *from == file).map(|(_, to)| *to));
        }
    }
    reached
}

/// What a path leads to.
enum Target<'a> {
    Module(&'a Module),
    /// An item that this file defines.
    Item(&'a Path),
}

/// The modules of one crate, by their paths.
struct Resolver<'a>(HashMap<&'a [String], &'a Module>);

/// The names that have been looked up among each module's imports, which can refer to each other.
type Visited<'a> = HashSet<(&'a [String], String)>;

impl<'a> Resolver<'a> {
    /// Follows `path` from `module`, through any re-exports. Another crate's item gives `None`.
    fn resolve(
        &self,
        module: &'a Module,
        path: &[String],
        visited: &mut Visited<'a>,
    ) -> Option<Target<'a>> {
        let Some((name, rest)) = path.split_first() else { return Some(Target::Module(module)) };
        let next = match name.as_str() {
            "crate" => Vec::new(),
            "self" => module.path.clone(),
            "super" => module.path.split_last()?.1.to_vec(),
            _ => [&module.path[..], std::slice::from_ref(name)].concat(),
        };
        // A function can have the name of a module, and only a module can have a path after it.
        let next = self.0.get(&next[..]).copied();
        if let Some(next) = next.filter(|_| !rest.is_empty()) {
            return self.resolve(next, rest, visited);
        }
        if module.items.iter().filter_map(defined_name).any(|defined| defined == name) {
            return Some(Target::Item(&module.file));
        }
        if !visited.insert((&module.path, name.clone())) {
            return next.map(Target::Module);
        }
        let mut imports = Vec::new();
        for item in &module.items {
            if let Item::Use(import) = item {
                flatten(&import.tree, Vec::new(), &mut imports);
            }
        }
        if let Some((_, source)) = imports.iter().find(|(imported, _)| imported == name) {
            return self.resolve(module, &[source, rest].concat(), visited);
        }
        next.map(Target::Module).or_else(|| {
            imports.iter().filter(|(imported, _)| imported == GLOB).find_map(|(_, source)| {
                let Target::Module(source) = self.resolve(module, source, visited)? else {
                    return None;
                };
                self.resolve(source, path, visited)
            })
        })
    }
}

/// Every path that a module's code uses, or imports for its own use.
#[derive(Default)]
struct Mentions(Vec<Vec<String>>);

impl Visit<'_> for Mentions {
    /// An inline module has its own scope, and is visited by itself.
    fn visit_item_mod(&mut self, _: &ItemMod) {}

    fn visit_item_use(&mut self, import: &ItemUse) {
        if matches!(import.vis, Visibility::Inherited) {
            let mut imports = Vec::new();
            flatten(&import.tree, Vec::new(), &mut imports);
            self.0.extend(imports.into_iter().map(|(_, path)| path));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

/// Lists each name that a `use` brings into scope, with the path that the name stands for.
fn flatten(tree: &UseTree, mut path: Vec<String>, imports: &mut Vec<(String, Vec<String>)>) {
    let (source, alias) = match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            return flatten(&step.tree, path, imports);
        }
        UseTree::Group(group) => {
            return group.items.iter().for_each(|tree| flatten(tree, path.clone(), imports));
        }
        UseTree::Glob(_) => return imports.push((GLOB.to_owned(), path)),
        UseTree::Name(name) => (&name.ident, None),
        UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
    };
    path.extend((source != "self").then(|| source.to_string()));
    imports.push((alias.or(path.last().cloned()).unwrap_or_default(), path));
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The circles of a crate in which `a.rs` uses `b.rs`, and `b.rs` also holds `code`.
    fn circles_with(code: &str) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("lib.rs", "mod a; mod b; pub use a::A as Renamed; pub use b::*;"),
            ("a.rs", "use crate::B; pub struct A(B);"),
            ("b.rs", &format!("pub struct B; {code}")),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        circles(&folder.path().join("lib.rs")).unwrap()
    }

    #[test]
    fn a_circle_is_found_through_imports_paths_and_re_exports() {
        for code in [
            "use crate::Renamed;",
            "use super::{a::{self}}; fn f(_: Vec<a::A>) {}",
            "fn f() { crate::a::A::new(); }",
            "use super::*; fn f(_: Renamed) {}",
            "mod inline { use crate::a::A; }",
        ] {
            let found = circles_with(code).concat();
            assert!(found.contains("a.rs -> b.rs") && found.contains("b.rs -> a.rs"), "{code}");
        }
    }

    #[test]
    fn each_circle_is_reported_once_without_the_import_that_joins_two() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("lib.rs"), "mod a; mod b; mod c; mod d; mod e;").unwrap();
        for (name, used) in [("a", "b"), ("b", "c"), ("c", "a d"), ("d", "e"), ("e", "d")] {
            let fields: String = used.split(' ').map(|used| format!("crate::{used}::T,")).collect();
            let file = folder.path().join(format!("{name}.rs"));
            std::fs::write(file, format!("pub struct T({fields});")).unwrap();
        }
        let found = circles(&folder.path().join("lib.rs")).unwrap();
        let imports: Vec<usize> = found.iter().map(|text| text.matches(" -> ").count()).collect();
        assert_eq!(imports, [3, 2], "{found:?}");
    }

    #[test]
    fn a_re_export_a_doc_link_or_a_test_is_no_dependency() {
        for code in [
            "pub use crate::a::A;",
            "use anyhow::anyhow; use super::*; fn f(_: Unknown) {}",
            "/// [`crate::a::A`]\nfn f() {}",
            "#[cfg(test)] mod tests { use crate::a::A; }",
        ] {
            assert_eq!(circles_with(code), [""; 0], "{code}");
        }
    }
}
