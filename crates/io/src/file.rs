//! Reads small files.

use std::{
    fs::File,
    io::{Error, ErrorKind, Read, Result},
    path::Path,
    sync::mpsc::sync_channel,
    time::Duration,
};

/// How long a named pipe may be without a writer.
const OPEN_TIME: Duration = Duration::from_secs(3);
/// A writer may have to ask a server for secrets, or its user for a passphrase.
const READ_TIME: Duration = Duration::from_secs(60);

/// Reads a whole regular file, or fails with [`ErrorKind::FileTooLarge`] if it has more than `limit`
/// bytes. It blocks. A pipe or a device is refused unopened, since opening one can wait for ever.
pub fn read_limited(path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
    if !path.as_ref().metadata()?.is_file() {
        return Err(Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
    }
    read_all(File::open(path)?, limit)
}

/// Like [`read_limited`], for input that is read only once and so may be a pipe or a device. It
/// fails with [`ErrorKind::TimedOut`] if a pipe has no writer, or its writer does not finish.
pub fn read_once(path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
    let path = path.as_ref().to_owned();
    if path.is_file() {
        return read_limited(path, limit);
    }
    let file = within(OPEN_TIME, "it is a pipe, and no program opened it", || File::open(path))?;
    within(READ_TIME, "it is a pipe or a device, and its input did not end", move || {
        read_all(file, limit)
    })
}

fn read_all(file: File, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(Error::new(
            ErrorKind::FileTooLarge,
            format!("it is larger than {}", bytesize::ByteSize(limit)).replace(".0 ", " "),
        ));
    }
    Ok(bytes)
}

/// A system call cannot be cancelled, so one that takes too long is left behind on its thread.
fn within<T: Send + 'static>(
    limit: Duration,
    cause: &str,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = sync_channel(1);
    std::thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    let timed_out = |_| Error::new(ErrorKind::TimedOut, format!("{cause} in {limit:?}"));
    result.recv_timeout(limit).map_err(timed_out)?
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
