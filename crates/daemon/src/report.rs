//! What commands print: tables for people, or the same facts as JSON.

use std::io::{self, Write};

use dispatcher_config::{Config, Finding, Row, Verdict};
use dispatcher_core::Fault;
use serde_json::json;

use crate::{mask_words, one_line};

/// Writes to standard output. A reader that has gone, as `head` does, is no failure.
pub fn print(text: &str) -> Result<(), Fault> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Fault::fatal(format!("cannot write the report: {error}")))
        }
        _ => Ok(()),
    }
}

/// Indented JSON, ending its last line.
pub fn json(value: impl serde::Serialize) -> String {
    format!("{:#}\n", json!(value))
}

/// Aligned columns. An empty cell shows as `-`.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let clean = |cell: String| if cell.is_empty() { "-".to_owned() } else { one_line(&cell) };
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(clean)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    // One long value must not push every other row's next column off the screen.
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(60));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A [`table`] under a row of headings.
pub fn titled<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table(std::iter::once(headings.map(str::to_owned)).chain(rows))
}

/// Each key of the config, with its masked value and its origin.
pub fn config(config: &Config, as_json: bool) -> String {
    let cells = |Row { key, value, origin }| [key, value, origin];
    if as_json {
        json(config.rows())
    } else {
        titled(["KEY", "VALUE", "ORIGIN"], config.rows().into_iter().map(cells))
    }
}

/// Prints the report of the command `check`, and fails if a check has failed. An `Err` stands for a
/// config that was refused. It is returned, and with `as_json` it is also printed as a finding.
pub fn print_checks(checked: Result<Vec<Finding>, Fault>, as_json: bool) -> Result<(), Fault> {
    let checks = match checked {
        Ok(checks) => checks,
        Err(fault) if as_json => {
            let mut finding = Finding::of_fault(Verdict::Fail, "config", &fault);
            finding.detail = mask_words(&finding.detail);
            return print(&json(json!({ "passed": false, "checks": [finding] }))).and(Err(fault));
        }
        Err(fault) => return Err(fault),
    };
    let failed = checks.iter().filter(|finding| finding.result == Verdict::Fail).count();
    print(&if as_json {
        json(json!({ "passed": failed == 0, "checks": checks }))
    } else {
        findings(&checks)
    })?;
    match failed {
        0 => Ok(()),
        1 => Err(Fault::fatal("1 check failed")),
        _ => Err(Fault::fatal(format!("{failed} checks failed"))),
    }
}

/// A [`table`] of findings, with each fix on a line of its own.
pub fn findings(findings: &[Finding]) -> String {
    let table = table(findings.iter().map(|Finding { result, feed, check, detail, .. }| {
        let result = format!("{result:?}").to_uppercase();
        [result, feed.clone().unwrap_or_default(), (*check).to_owned(), detail.clone()]
    }));
    let with_fix = |(row, finding): (&str, &Finding)| match &finding.fix {
        Some(fix) => format!("{row}\n      fix: {}\n", one_line(fix)),
        None => format!("{row}\n"),
    };
    table.lines().zip(findings).map(with_fix).collect()
}

/// A shell's completion script for the program whose arguments are `T`.
pub fn completions<T: clap::CommandFactory>(shell: clap_complete::Shell) -> String {
    let (mut command, mut script) = (T::command(), Vec::new());
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
