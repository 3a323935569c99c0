//! The signals that ask a process to stop.

use crate::Error;

/// Resolves at SIGTERM, which Docker, systemd and Kubernetes send, or at Ctrl-C. From this call on,
/// neither kills the process, so call it before handlers start.
///
/// ```no_run
/// # async fn example(subscriber: dispatcher_bus::Subscriber) -> Result<(), dispatcher_bus::Error> {
/// let broker = dispatcher_bus::Broker::connect("amqp://localhost", "shop", "billing").await?;
/// let stop = dispatcher_bus::stop_signal()?;
/// subscriber.start(&broker).await?;
/// stop.await;
/// broker.shutdown().await;
/// # Ok(())
/// # }
/// ```
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send, Error> {
    dispatcher_io::stop_signal().map_err(|fault| Error::config(fault.to_string()))
}
