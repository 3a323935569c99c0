//! A runtime for work that must go on while a test's own runtime is blocked or paused.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub(crate) static BACKGROUND: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("testkit").enable_all().build().expect("a runtime")
});
