//! Reads config files as editors and shells save them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use config::{FileFormat, Format, Map};

use crate::Error;

const MAX_BYTES: u64 = 1 << 20;

/// The path itself, or a folder's visible `*.toml` files by name.
pub(super) fn expand(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let failed =
        |error| Error::usage(format!("cannot read the config folder {}: {error}", path.display()));
    let mut files = Vec::new();
    for entry in path.read_dir().map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".toml") && !name.starts_with('.') {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

pub(super) fn parse(path: &Path) -> Result<Map<String, config::Value>, Error> {
    let text = read("config file", path)?;
    FileFormat::Toml
        .parse(None, &text)
        .map_err(|error| syntax_error(path, &text, &error.to_string()))
}

/// The text of a small file, without its BOM and with `\n` for line ends.
pub(super) fn read(what: &str, path: &Path) -> Result<String, Error> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("cannot read the {what} {}: {cause}", shown(path)))
    };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error).with_fix("check the path, and who may read the file"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(&"it is larger than 1 MiB").with_fix("check that it is the right file"));
    }
    let text = decode(&bytes).map_err(|cause| refuse(&cause).with_fix("save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// A URI is easily given where the path of its file belongs.
fn shown(path: &Path) -> String {
    crate::mask(&path.to_string_lossy())
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok().filter(|_| rest.is_empty());
        text.ok_or_else(|| "it is damaged UTF-16".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let valid = &bytes[..error.utf8_error().valid_up_to()];
            format!("line {} is not UTF-8", valid.split(|byte| *byte == b'\n').count())
        })?,
    };
    if text.contains('\0') { Err("it is not UTF-8 text".to_owned()) } else { Ok(text) }
}

/// Rewrites the parser's report without the line that it quotes, which may hold a password.
fn syntax_error(path: &Path, text: &str, report: &str) -> Error {
    let place = report.lines().next().and_then(|first| first.strip_prefix("TOML parse error at "));
    let cause = report.lines().last().unwrap_or_default();
    let Some(place) = place else {
        return Error::usage(format!("{} is not valid TOML: {cause}", path.display()));
    };
    let number = place.split([' ', ',']).nth(1).and_then(|number| number.parse::<usize>().ok());
    let line = number.and_then(|n| text.lines().nth(n.saturating_sub(1))).unwrap_or_default();
    let fix = if line.contains(['“', '”', '‘', '’', '„']) {
        "replace the curly quotes on that line with straight ones"
    } else if line.contains(|c: char| !c.is_ascii() && is_blank(c)) {
        "replace the no-break or invisible space on that line with a plain one"
    } else if cause.contains("duplicate") {
        "keep one of the two"
    } else if line.contains('\\') {
        "write a value that has backslashes in single quotes"
    } else {
        "write each setting as key = \"value\", with text in quotes, under a [section] line"
    };
    Error::usage(format!("{} is not valid TOML at {place}: {cause}", path.display())).with_fix(fix)
}

/// White space, and the invisible characters that come along when text is pasted.
pub(super) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}')
}
