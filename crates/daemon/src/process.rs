//! Starting and ending a program: arguments, the async runtime and the exit status.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use dispatcher_config::mask;
use dispatcher_core::{Fault, FaultClass};

use crate::{logs, signals};

/// Feeds take up to 9 s to stop, and the promise is 10.
const LOG_FLUSH_TIME: Duration = Duration::from_millis(700);

/// Runs `main` on one thread and reports its error. The exit status is 2 for bad usage or config,
/// and 1 for any other failure. With glibc it first executes the program anew, so nothing
/// before it may have an effect.
pub fn run(main: impl Future<Output = Result<(), Fault>>) -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    crate::allocator::restart_with_fixed_thresholds();
    let writer = logs::start_writer();
    let Ok(runtime) =
        tokio::runtime::Builder::new_current_thread().enable_all().build().inspect_err(|error| {
            logs::report(&Fault::fatal(format!("cannot start the async runtime: {error}")));
        })
    else {
        return ExitCode::FAILURE;
    };
    let main = async {
        signals::ignore_others()?;
        main.await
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

/// Like `T::parse`, except that a complaint never repeats the password of a misplaced URI. With
/// no subcommand the program is the daemon, which goes on when its terminal closes.
pub fn parse_arguments<T: clap::Parser>() -> T {
    let parsed = T::command().try_get_matches().and_then(|matches| {
        if matches.subcommand().is_some() {
            signals::run_as_command();
        }
        T::from_arg_matches(&matches).map_err(|error| error.format(&mut T::command()))
    });
    parsed.unwrap_or_else(|error| {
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
            .with_fix(format!("put every {flag} after the command")));
    }
    Ok(())
}
