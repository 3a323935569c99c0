//! Reads the small files that hold secrets.

use std::{path::Path, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

use crate::{Error, ErrorKind};

/// Room for a system's whole bundle of CA certificates.
const LIMIT: u64 = 1024 * 1024;
const MAX_READING_THREADS: usize = 8;

/// The file's text, without a byte order mark. It blocks.
pub(crate) fn read(path: &Path) -> Result<String, Error> {
    let text = read_text(path).map_err(|cause| {
        Error::config(format!("cannot read {}: {cause}", path.display()))
            .with_source(cause)
            .explain_open_files()
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_text(path: &Path) -> std::io::Result<String> {
    let bytes = dispatcher_io::read_limited(path, LIMIT)?;
    String::from_utf8(bytes).map_err(|_| std::io::Error::other("it is not UTF-8 text"))
}

/// Runs reads off the runtime. A read from a file system that hangs cannot be cancelled, so the
/// number of threads is limited, or else retries would use up the runtime's.
#[derive(Clone)]
pub(crate) struct Readers(Arc<Semaphore>);

impl Readers {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_READING_THREADS)))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        read: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let reading = async {
            let permit = self.0.clone().acquire_owned().await.ok()?;
            tokio::task::spawn_blocking(move || (read(), permit).0).await.ok()
        };
        timeout(limit, reading).await.ok().flatten().unwrap_or_else(|| {
            let cause = format!("the URI file or the TLS files could not be read in {limit:?}");
            Err(Error::new(ErrorKind::Timeout, cause)
                .with_fix("check that the file system which holds them responds"))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;

    use super::*;

    #[tokio::test]
    #[expect(clippy::await_holding_lock, reason = "the lock stands for a file system that hangs")]
    async fn reads_that_hang_time_out_and_take_a_limited_number_of_threads() {
        let (readers, disk) = (Readers::new(), Arc::new(RwLock::new(0)));
        let hang = disk.write().unwrap();
        for _ in 0..MAX_READING_THREADS * 2 {
            let disk = disk.clone();
            let read = readers.run(Duration::from_millis(5), move || Ok(*disk.read().unwrap()));
            assert_eq!(read.await.unwrap_err().kind(), ErrorKind::Timeout);
        }
        assert_eq!(Arc::strong_count(&disk), 1 + MAX_READING_THREADS);

        drop(hang);
        assert_eq!(readers.run(Duration::from_secs(60), || Ok(7)).await, Ok(7));
    }
}
