//! Finds Rust snippets of the docs that the workspace does not compile.
//!
//! A snippet counts as compiled if an example or an integration test holds the same lines, apart
//! from their indentation. Clippy and the tests build those files, so no further build is needed.

/// The line numbers at which the Rust snippets of `markdown` begin that none of `sources` holds.
pub(super) fn uncompiled(markdown: &str, sources: &[String]) -> Vec<usize> {
    let sources: Vec<Vec<&str>> =
        sources.iter().map(|source| source.lines().map(str::trim).collect()).collect();
    let mut lines = markdown.lines().map(str::trim).zip(1..);
    let mut missing = Vec::new();
    while let Some((_, start)) = lines.find(|(line, _)| opens_rust_block(line)) {
        let body = lines.by_ref().map(|(line, _)| line);
        let snippet: Vec<&str> = body.take_while(|line| !line.starts_with("```")).collect();
        let holds =
            |source: &Vec<&str>| (0..source.len()).any(|at| source[at..].starts_with(&snippet));
        if !sources.iter().any(holds) {
            missing.push(start);
        }
    }
    missing
}

fn opens_rust_block(line: &str) -> bool {
    let language = line.trim_start_matches(['`', ' ']).split([',', ' ']).next();
    line.starts_with("```") && matches!(language, Some("rust" | "rs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snippet_must_match_a_compiled_file_line_for_line() {
        let sources = ["fn main() {\n    a();\n    b();\n    // c();\n}".to_owned()];
        let check = |markdown| uncompiled(markdown, &sources);
        assert!(check("```rust\na();\nb();\n```\n```sh\nls\n```").is_empty());
        assert_eq!(check("text\n```rust\nb();\na();\n```"), [2]);
        assert_eq!(check("```rust\na();\n```\n  ```rust,no_run\n  c();\n  ```"), [4]);
    }
}
