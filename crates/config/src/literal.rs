//! Finds variables and flags that were written for a shell, and were passed on without one.
//!
//! Guessing what was meant is not safe: another program may have run with the same literal value,
//! and have left a checkpoint or an exchange under that name.

use dispatcher_core::Fault;

use crate::tree::is_blank;

/// Takes the origins and texts of values, and names all that are suspect. It shows no value, since
/// any may hold a password.
pub(crate) fn refuse_shell_syntax<'a>(
    values: impl Iterator<Item = (&'a str, String)>,
) -> Result<(), Fault> {
    let mut problems: Vec<_> = values
        .filter_map(|(origin, text)| Some(format!("the value of the {origin} {}", problem(&text)?)))
        .collect();
    if problems.is_empty() {
        return Ok(());
    }
    problems.sort();
    Err(Fault::config(problems.join("; ")).with_fix(
        "write the bare value: `docker run --env-file` and Kubernetes pass on quotes and comments \
         as part of it. If they do belong to the value, set its key in a --config file",
    ))
}

fn problem(text: &str) -> Option<&'static str> {
    let text = text.trim_matches(is_blank);
    let starts_with_name = |rest: &str| rest.starts_with(|c: char| c.is_ascii_uppercase());
    // A password in a URI may hold any of these.
    let has_reference = !text.contains("://") && (text.contains("${") || text.contains("$("));
    if text.starts_with(['"', '\'', '`', '“', '”', '„', '‘', '’']) || text.ends_with('"')
    {
        Some("has quotes")
    } else if has_reference || text.strip_prefix('$').is_some_and(starts_with_name) {
        Some("has a reference to a variable that was not expanded")
    } else if text.contains(" #") || text.contains("\t#") {
        Some("has a comment")
    } else {
        None
    }
}
