//! The limit on open files, which counts connections too.

/// Raises the limit to `needed` or `wanted`, whichever is more, and warns if it stays below `needed`.
#[cfg(unix)]
pub fn raise_open_files_limit(needed: usize, wanted: usize) {
    use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

    let (Ok((soft, hard)), needed) = (getrlimit(Resource::RLIMIT_NOFILE), needed as rlim_t) else {
        return;
    };
    let raised = needed.max(wanted as rlim_t).min(hard).max(soft);
    let limit = setrlimit(Resource::RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised);
    if limit < needed {
        tracing::warn!(
            fix = format!("raise it to {needed} with `ulimit -n`, or with LimitNOFILE in systemd"),
            "the limit on open files is {limit}, and the feeds can need {needed} when all are busy"
        );
    }
}

/// Other systems have no such limit.
#[cfg(not(unix))]
pub fn raise_open_files_limit(_: usize, _: usize) {}
