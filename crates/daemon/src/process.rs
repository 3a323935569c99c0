//! Starting and ending a program: arguments, the async runtime, signals and the exit status.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use dispatcher_config::mask;
use dispatcher_core::{Fault, FaultClass};

use crate::logs;

/// Feeds take up to 9 s to stop, and the promise is 10.
const LOG_FLUSH_TIME: Duration = Duration::from_millis(700);

/// Runs `main` on one thread and reports its error. The exit status is 2 for bad usage or config,
/// and 1 for any other failure.
pub fn run(main: impl Future<Output = Result<(), Fault>>) -> ExitCode {
    let writer = logs::start_writer();
    let Ok(runtime) =
        tokio::runtime::Builder::new_current_thread().enable_all().build().inspect_err(|error| {
            logs::report(&Fault::fatal(format!("cannot start the async runtime: {error}")));
        })
    else {
        return ExitCode::FAILURE;
    };
    let result = runtime.block_on(main).inspect_err(logs::report);
    let flush = runtime.spawn_blocking(|| logs::flush(writer));
    let _ = runtime.block_on(async { tokio::time::timeout(LOG_FLUSH_TIME, flush).await });
    // A name lookup or a write to a full pipe may never return.
    runtime.shutdown_background();
    ExitCode::from(
        result.map_or_else(|fault| if fault.class() == FaultClass::Config { 2 } else { 1 }, |()| 0),
    )
}

/// Like `T::parse`, except that a complaint never repeats the password of a misplaced URI.
pub fn parse_arguments<T: clap::Parser>() -> T {
    T::try_parse().unwrap_or_else(|error| {
        let plain = error.to_string();
        let masked = std::env::args_os().fold(plain.clone(), |text, argument| {
            let argument = argument.to_string_lossy();
            let flag = argument.split_once('=').filter(|(name, _)| name.starts_with('-'));
            let value = flag.map_or(&*argument, |(_, value)| value);
            text.replace(value, &mask(value))
        });
        if masked == plain {
            error.exit();
        }
        let _ = std::io::stderr().write_all(masked.as_bytes());
        std::process::exit(error.exit_code())
    })
}

/// Refuses a repeatable flag of which the parser has `kept` only those after the command.
pub fn refuse_split_list(flag: &str, kept: usize) -> Result<(), Fault> {
    let is_flag = |word: &OsString| word.to_string_lossy().split('=').next() == Some(flag);
    if std::env::args_os().take_while(|word| word != "--").filter(is_flag).count() > kept {
        return Err(Fault::config(format!("{flag} stands both before and after the command"))
            .with_fix(format!("put every {flag} after it")));
    }
    Ok(())
}

/// SIGTERM and SIGINT, caught from the moment that this is made.
#[derive(Debug)]
pub struct Signals {
    #[cfg(unix)]
    caught: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    caught: (tokio::signal::windows::CtrlClose, tokio::signal::windows::CtrlC),
}

impl Signals {
    /// Starts catching them.
    pub fn listen() -> Result<Self, Fault> {
        let failed = |error| Fault::fatal(format!("cannot catch signals: {error}"));
        #[cfg(unix)]
        let caught = {
            use tokio::signal::unix::{SignalKind, signal};
            [
                signal(SignalKind::terminate()).map_err(failed)?,
                signal(SignalKind::interrupt()).map_err(failed)?,
            ]
        };
        #[cfg(windows)]
        let caught = {
            use tokio::signal::windows::{ctrl_c, ctrl_close};
            (ctrl_close().map_err(failed)?, ctrl_c().map_err(failed)?)
        };
        Ok(Self { caught })
    }

    /// Waits for either, and gives its name. Cancelling it loses no signal.
    pub async fn stop_requested(&mut self) -> &'static str {
        #[cfg(unix)]
        let [terminate, interrupt] = &mut self.caught;
        #[cfg(windows)]
        let (terminate, interrupt) = &mut self.caught;
        tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        }
    }
}
