//! The signals that ask a process to stop.

use std::io;

use dispatcher_core::Fault;

/// Resolves at SIGTERM, which Docker, systemd and Kubernetes send, or at SIGINT, which is Ctrl-C.
/// On Windows it resolves at Ctrl-C, or when the console is closed.
///
/// From this call on, neither signal kills the process, and one that comes before the `await` is
/// kept. So call it before the work starts. The runtime needs its I/O driver, as with
/// `#[tokio::main]`.
///
/// # Errors
///
/// The system refuses to catch the signals.
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send, Fault> {
    let failed = |cause: io::Error| Fault::fatal(format!("cannot listen for signals: {cause}"));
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
