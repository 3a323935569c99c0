//! Relative links and their anchors.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use dispatcher_testkit::Scratch;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::root;

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let pages = markdown_files(root());
    assert!(pages.contains(&root().join("docs/guides/event-store.md")), "found only {pages:?}");
    let broken: Vec<String> = pages.iter().flat_map(|page| broken_links(page)).collect();
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn a_missing_file_or_heading_is_reported_with_its_line() {
    let folder = Scratch::new("links");
    folder.write("other.md", "# The `start` key's use\n## Limits\n## Limits\n```\n# Code\n```");
    let page = folder.write(
        "page.md",
        "# Top\n\
         [a](other.md#the-start-keys-use) [b](other.md#limits-1) [c](#top) [d](https://a.example)\n\
         [e](other.md#code)\n\
         ![f](gone.svg)\n\n\
         | Table |\n|---|\n| [g](#limits) |",
    );
    let expected = [
        "3: other.md#code: no such heading",
        "4: gone.svg: no such file",
        "8: #limits: no such heading",
    ];
    assert_eq!(broken_links(&page), expected.map(|text| format!("{}:{text}", page.display())));
}

fn markdown_files(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            if ![".git", "node_modules", "target"].iter().any(|foreign| name == *foreign) {
                pages.extend(markdown_files(&path));
            }
        } else if path.extension().is_some_and(|ending| ending == "md") {
            pages.push(path);
        }
    }
    pages
}

fn broken_links(page: &Path) -> Vec<String> {
    let markdown = fs::read_to_string(page).unwrap();
    let mut broken = Vec::new();
    for (event, range) in Parser::new_ext(&markdown, Options::ENABLE_TABLES).into_offset_iter() {
        if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            && let Err(reason) = follow(page, &dest_url)
        {
            let line = markdown[..range.start].matches('\n').count() + 1;
            broken.push(format!("{}:{line}: {dest_url}: {reason}", page.display()));
        }
    }
    broken
}

fn follow(page: &Path, link: &str) -> Result<(), &'static str> {
    if link.contains("://") || link.starts_with("mailto:") {
        return Ok(());
    }
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if !target.exists() {
        return Err("no such file");
    }
    let has_anchor = |markdown: String| anchors(&markdown).contains(anchor);
    if !anchor.is_empty() && !fs::read_to_string(target).is_ok_and(has_anchor) {
        return Err("no such heading");
    }
    Ok(())
}

/// The anchors that GitHub gives to the headings.
fn anchors(markdown: &str) -> HashSet<String> {
    let mut anchors = HashSet::new();
    let mut heading = String::new();
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                let mut slug = heading.to_lowercase().replace(' ', "-");
                slug.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                let numbered = (1..).map(|repeat| format!("{slug}-{repeat}"));
                let mut names = [slug.clone()].into_iter().chain(numbered);
                anchors.insert(names.find(|name| !anchors.contains(name)).unwrap());
            }
            _ => {}
        }
    }
    anchors
}
