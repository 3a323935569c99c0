//! Reads the small files that hold secrets.

use std::path::Path;

use crate::Error;

/// Room for a system's whole bundle of CA certificates.
const LIMIT: u64 = 1024 * 1024;

/// The file's text, without a byte order mark.
pub(crate) fn read(path: &Path) -> Result<String, Error> {
    let text = read_text(path).map_err(|cause| {
        Error::config(format!("cannot read {}: {cause}", path.display())).with_source(cause)
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_text(path: &Path) -> std::io::Result<String> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    let bytes = dispatcher_io::read_limited(path, LIMIT)?;
    String::from_utf8(bytes).map_err(|_| std::io::Error::other("it is not UTF-8 text"))
}
