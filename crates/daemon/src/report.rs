//! What commands print: tables for people, or the same facts as JSON.

use std::io::{self, Write};
use std::time::Duration;

use bson::DateTime;
use serde_json::{Value, json};

use crate::{Config, Error, one_line};

/// Writes to standard output. A reader that has gone, as `head` does, is no failure.
pub fn print(text: &str) -> Result<(), Error> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failure(format!("cannot write the report: {error}")))
        }
        _ => Ok(()),
    }
}

/// Indented JSON, ending its last line.
pub fn json(value: impl Into<Value>) -> String {
    format!("{:#}\n", value.into())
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
    let rows = config.rows().into_iter().map(|row| [row.key, row.value, row.origin.to_string()]);
    if !as_json {
        return titled(["KEY", "VALUE", "ORIGIN"], rows);
    }
    let object =
        |[key, value, origin]: [_; 3]| json!({ "key": key, "value": value, "origin": origin });
    json(rows.map(object).collect::<Vec<_>>())
}

/// RFC 3339, in UTC.
pub fn time(time: DateTime) -> String {
    time.try_to_rfc3339_string().unwrap_or_else(|_| format!("{} ms", time.timestamp_millis()))
}

/// The two largest units, such as `3h 12m`.
pub fn span(span: Duration) -> String {
    let text = humantime::format_duration(Duration::from_secs(span.as_secs())).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
