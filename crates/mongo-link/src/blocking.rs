//! Reads files away from the runtime's threads.

use std::sync::Arc;

use mongodb::Client;
use mongodb::options::ClientOptions;
use tokio::sync::Mutex;

use crate::{LinkError, tls};

/// Runs one job at a time, so that a file system that hangs costs one thread however often a call is
/// retried. Clones share that limit.
#[derive(Clone, Default)]
pub(crate) struct BlockingThread(Arc<Mutex<()>>);

impl BlockingThread {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        action: &str,
        job: impl FnOnce(&str) -> Result<T, LinkError> + Send + 'static,
    ) -> Result<T, LinkError> {
        let (turn, owned_action) = (Arc::clone(&self.0).lock_owned().await, action.to_owned());
        let ended = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            job(&owned_action)
        });
        ended.await.unwrap_or_else(|why| Err(LinkError::transient(action, &why.to_string())))
    }

    /// The driver reads the TLS files as it builds a client, with blocking calls.
    pub(crate) async fn build_client(
        &self,
        action: &str,
        options: Box<ClientOptions>,
    ) -> Result<Client, LinkError> {
        let build = move |action: &str| {
            // The files were good when the link was made, so they are probably being renewed.
            tls::check_files(options.tls.as_ref()).map_err(|why| LinkError::retry(action, &why))?;
            Client::with_options(*options).map_err(|error| LinkError::new(action, &error))
        };
        self.run(action, build).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_job_that_hangs_stops_no_timer_and_is_not_joined_by_its_retries() {
        let (thread, limit) = (BlockingThread::default(), Duration::from_millis(20));
        let (release, released) = std::sync::mpsc::sync_channel::<()>(0);
        let hanging = thread.run("read", move |_| Ok(released.recv()));
        assert!(tokio::time::timeout(limit, hanging).await.is_err());
        assert!(tokio::time::timeout(limit, thread.run("read", |_| Ok(()))).await.is_err());
        drop(release);
        thread.run("read", |_| Ok(())).await.unwrap();
    }
}
