//! The signals that an operator or a terminal sends.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use dispatcher_core::Fault;

/// Whether the program should end when its terminal closes.
static ENDS_WITH_TERMINAL: AtomicBool = AtomicBool::new(false);

/// Whether SIGHUP reloads the config, and so is not ignored.
static RELOADS: AtomicBool = AtomicBool::new(false);

/// The signals that ask for a clean stop, caught from the moment that this is made: SIGTERM, SIGINT
/// and SIGQUIT, and SIGHUP for a command that prints to a terminal.
#[derive(Debug)]
pub struct Signals(Vec<(&'static str, platform::Listener)>);

impl Signals {
    /// Starts catching them.
    pub fn listen() -> Result<Self, Fault> {
        let with_terminal = ENDS_WITH_TERMINAL.load(Ordering::Relaxed);
        platform::stopping(with_terminal).map(Self).map_err(failed)
    }

    /// Waits for one, and gives its name. Cancelling it loses no signal.
    pub async fn stop_requested(&mut self) -> &'static str {
        self.next().await
    }

    async fn next(&mut self) -> &'static str {
        std::future::poll_fn(|context| {
            let mut listeners = self.0.iter_mut();
            listeners
                .find_map(|(name, listener)| {
                    listener.poll_recv(context).is_ready().then_some(*name)
                })
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// SIGHUP, for a daemon that reloads its config. It is caught from the moment that this is made.
#[derive(Debug)]
pub struct ReloadSignal(Signals);

impl ReloadSignal {
    /// Starts catching it.
    pub fn listen() -> Result<Self, Fault> {
        RELOADS.store(true, Ordering::Relaxed);
        Ok(Self(Signals(platform::reloading().map_err(failed)?)))
    }

    /// Waits for it. Cancelling it loses no signal.
    pub async fn received(&mut self) {
        self.0.next().await;
    }
}

/// Notes that the program runs a command, and not the daemon. A command ends with its terminal.
/// `nohup` takes both outputs off the terminal, so a command under it goes on.
pub(crate) fn run_as_command() {
    let has_terminal = io::stdout().is_terminal() || io::stderr().is_terminal();
    ENDS_WITH_TERMINAL.store(has_terminal, Ordering::Relaxed);
}

/// Catches the signals that mean nothing here, and would kill the program, and logs each.
pub(crate) fn ignore_others() -> Result<(), Fault> {
    let with_terminal = ENDS_WITH_TERMINAL.load(Ordering::Relaxed);
    let mut signals = Signals(platform::ignored(with_terminal).map_err(failed)?);
    tokio::spawn(async move {
        loop {
            let name = signals.next().await;
            if name != "SIGHUP" || !RELOADS.load(Ordering::Relaxed) {
                tracing::warn!("ignoring {name}; SIGTERM stops the program");
            }
        }
    });
    Ok(())
}

fn failed(error: io::Error) -> Fault {
    Fault::fatal(format!("cannot catch signals: {error}"))
}

#[cfg(unix)]
mod platform {
    use std::io::Result;

    pub(super) use tokio::signal::unix::Signal as Listener;
    use tokio::signal::unix::{SignalKind, signal};

    const HANGUP: (&str, SignalKind) = ("SIGHUP", SignalKind::hangup());
    const STOPPING: [(&str, SignalKind); 3] = [
        ("SIGTERM", SignalKind::terminate()),
        ("SIGINT", SignalKind::interrupt()),
        ("SIGQUIT", SignalKind::quit()),
    ];
    const IGNORED: [(&str, SignalKind); 3] = [
        ("SIGUSR1", SignalKind::user_defined1()),
        ("SIGUSR2", SignalKind::user_defined2()),
        ("SIGALRM", SignalKind::alarm()),
    ];

    pub(super) fn stopping(with_terminal: bool) -> Result<Vec<(&'static str, Listener)>> {
        STOPPING.into_iter().chain(with_terminal.then_some(HANGUP)).map(listen).collect()
    }

    pub(super) fn ignored(with_terminal: bool) -> Result<Vec<(&'static str, Listener)>> {
        // Rust ignores SIGPIPE, but a failed `exec` undoes that. The handler outlives its listener.
        drop(signal(SignalKind::pipe())?);
        IGNORED.into_iter().chain((!with_terminal).then_some(HANGUP)).map(listen).collect()
    }

    pub(super) fn reloading() -> Result<Vec<(&'static str, Listener)>> {
        Ok(vec![listen(HANGUP)?])
    }

    fn listen((name, kind): (&'static str, SignalKind)) -> Result<(&'static str, Listener)> {
        Ok((name, signal(kind)?))
    }
}

#[cfg(windows)]
mod platform {
    use std::io::Result;
    use std::task::{Context, Poll};

    use tokio::signal::windows::{CtrlC, CtrlClose, ctrl_c, ctrl_close};

    #[derive(Debug)]
    pub(super) enum Listener {
        Close(CtrlClose),
        Interrupt(CtrlC),
    }

    impl Listener {
        pub(super) fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<()>> {
            match self {
                Self::Close(listener) => listener.poll_recv(context),
                Self::Interrupt(listener) => listener.poll_recv(context),
            }
        }
    }

    pub(super) fn stopping(_: bool) -> Result<Vec<(&'static str, Listener)>> {
        let (close, interrupt) = (Listener::Close(ctrl_close()?), Listener::Interrupt(ctrl_c()?));
        Ok(vec![("SIGTERM", close), ("SIGINT", interrupt)])
    }

    pub(super) fn ignored(_: bool) -> Result<Vec<(&'static str, Listener)>> {
        Ok(Vec::new())
    }

    pub(super) fn reloading() -> Result<Vec<(&'static str, Listener)>> {
        Ok(Vec::new())
    }
}
