//! Has glibc's allocator give the memory of large messages back to the system.
//!
//! By default it raises its threshold for mapping a block by itself to the largest block that was
//! freed. Later messages then come from the heap, where one small block that lives on keeps all the
//! memory below it. A fixed threshold prevents that. Safe code can set one only through the
//! environment, which glibc reads when a program starts.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

const THRESHOLDS: [(&str, &str); 2] = [
    ("MALLOC_MMAP_THRESHOLD_", "1048576"),
    // It would otherwise be 128 KiB, and the heap would shrink and grow with every batch.
    ("MALLOC_TRIM_THRESHOLD_", "4194304"),
];
/// glibc removes its own variables for a program with file capabilities, so they cannot show that
/// the program has been started again.
const RESTARTED: &str = "DISPATCHER_MALLOC_CONFIGURED";

/// Executes the program anew, as the same process, with the thresholds set. It returns if that has
/// been done, if the user has chosen a threshold, or if it cannot be done, which only costs memory.
pub(crate) fn restart_with_fixed_thresholds() {
    let is_set = |name: &str| env::var_os(name).is_some();
    let is_tuned = env::var("GLIBC_TUNABLES").is_ok_and(|all| all.contains("glibc.malloc."));
    if is_tuned || is_set(RESTARTED) || THRESHOLDS.iter().any(|(name, _)| is_set(name)) {
        return;
    }
    let (Ok(program), mut arguments) = (env::current_exe(), env::args_os()) else { return };
    // Under `ld.so PROGRAM`, the executable is the loader.
    let is_loader = |name: &str| name.starts_with("ld-") || name.starts_with("ld.so");
    if program.file_name().and_then(|name| name.to_str()).is_some_and(is_loader) {
        return;
    }
    let name = arguments.next().unwrap_or_default();
    let _ = Command::new(program)
        .arg0(name)
        .args(arguments)
        .envs(THRESHOLDS)
        .env(RESTARTED, "1")
        .exec();
}
