//! Reads small files.

use std::{
    fs::File,
    io::{Error, ErrorKind, Read, Result},
    path::Path,
};

/// Reads a whole file, or fails with [`ErrorKind::FileTooLarge`] if it has more than `limit` bytes.
/// It blocks, and on a named pipe it waits for a writer.
pub fn read_limited(path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(Error::new(
            ErrorKind::FileTooLarge,
            format!("it is larger than {}", bytesize::ByteSize(limit)).replace(".0 ", " "),
        ));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_whole_or_not_at_all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "1234").unwrap();
        assert_eq!(read_limited(&file, 4).unwrap(), b"1234");
        assert_eq!(read_limited(&file, 3).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }
}
