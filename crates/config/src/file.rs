//! Reads config files as editors and shells save them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use config::{FileFormat, Format, Map, Value};
use dispatcher_core::Fault;

use crate::mask::mask;
use crate::tree::is_blank;

const MAX_BYTES: u64 = 1 << 20;

/// The path itself, or a folder's visible `*.toml` files by name.
pub(crate) fn expand(path: &Path) -> Result<Vec<PathBuf>, Fault> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let failed = |error| {
        Fault::config(format!("cannot read the config folder {}: {error}", path.display()))
            .with_fix("check the path, and who may read the folder")
    };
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

/// Each config file under `paths`, with the time of its last change and its size, where those can be
/// read. The answer differs after any edit, and after a file is added or removed.
pub fn file_versions(paths: &[PathBuf]) -> Vec<(PathBuf, Option<(SystemTime, u64)>)> {
    let version = |file: PathBuf| {
        let facts = file.metadata().ok().filter(|facts| facts.is_file());
        (file, facts.and_then(|facts| Some((facts.modified().ok()?, facts.len()))))
    };
    paths.iter().flat_map(|path| expand(path).unwrap_or_default()).map(version).collect()
}

/// The file's text, with `\n` for line ends.
fn read(path: &Path) -> Result<String, Fault> {
    // A URI is easily given where a path belongs.
    let refuse = |cause| {
        Fault::config(format!(
            "cannot read the config file {}: {cause}",
            mask(&path.to_string_lossy())
        ))
    };
    // A pipe is welcome, as in `--config <(…)` and `--config /dev/stdin`.
    let bytes = dispatcher_io::read_once(path, MAX_BYTES).map_err(|error| {
        refuse(error.to_string()).with_fix(match error.kind() {
            ErrorKind::TimedOut => {
                "name a regular file, or have a program write to the pipe and close it"
            }
            _ => "check the path, and who may read the file",
        })
    })?;
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(at) = text.find(|c| c == '\0' || is_damaged && c == char::REPLACEMENT_CHARACTER) {
        let line = text[..at].split('\n').count();
        return Err(
            refuse(format!("line {line} is not {}", encoding.name())).with_fix("save it as UTF-8")
        );
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// An error never quotes its line, which may hold a password.
pub(crate) fn parse(path: &Path) -> Result<Map<String, Value>, Fault> {
    let (name, text) = (path.display(), &read(path)?);
    FileFormat::Toml.parse(Some(&format!("file {name}")), text).map_err(|error| {
        let Some(error) = error.downcast_ref::<toml::de::Error>() else {
            return Fault::config(format!("{name} is not valid TOML: {error}"));
        };
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let (number, start) = before.split('\n').enumerate().last().unwrap_or_default();
        let place = format!("line {}, column {}", number + 1, start.chars().count() + 1);
        Fault::config(format!("{name} is not valid TOML at {place}: {}", error.message()))
            .with_fix(fix(text.lines().nth(number).unwrap_or_default(), error.message()))
    })
}

fn fix(line: &str, cause: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’', '„']) {
        "replace the curly quotes on that line with straight ones"
    } else if line.contains(|c: char| !c.is_ascii() && is_blank(c)) {
        "replace the no-break or invisible space on that line with a plain one"
    } else if cause.contains("duplicate") {
        "the key or table appears twice; keep one of the two"
    } else if line.contains('\\') {
        "write a value that has backslashes in single quotes"
    } else {
        "write each setting as key = \"value\", with text in quotes, under a [section] line"
    }
}
