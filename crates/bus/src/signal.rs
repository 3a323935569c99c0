//! The signals that ask a process to stop.

use std::io;

use crate::Error;

/// Resolves at SIGTERM, which Docker, systemd and Kubernetes send, or at SIGINT, which is Ctrl-C.
/// On Windows it resolves at Ctrl-C, or when the console is closed.
///
/// From this call on, neither signal kills the process, and one that comes before the `await` is
/// kept. So call it before handlers start. The runtime needs its I/O driver, as with
/// `#[tokio::main]`.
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
    let failed = |cause: io::Error| Error::config(format!("cannot listen for signals: {cause}"));
    #[cfg(unix)]
    let (terminate, interrupt) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::terminate()), signal(SignalKind::interrupt()))
    };
    #[cfg(windows)]
    let (terminate, interrupt) =
        (tokio::signal::windows::ctrl_close(), tokio::signal::windows::ctrl_c());
    let (mut terminate, mut interrupt) = (terminate.map_err(failed)?, interrupt.map_err(failed)?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
