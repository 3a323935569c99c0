//! A program that cannot execute itself anew, as under a security profile that forbids it.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::{fs, os::fd::AsRawFd};

use dispatcher_testkit::{Feed, Ledger, Mongo, Rabbit, Signal, unique};

use crate::program::DISPATCHERD;

#[tokio::test]
async fn a_daemon_that_cannot_execute_itself_still_survives_a_broken_pipe() {
    // A program that is started from a deleted file has no path to execute.
    let link = format!("{DISPATCHERD}-{}", unique("deleted"));
    fs::hard_link(DISPATCHERD, &link).unwrap();
    let file = fs::File::open(&link).unwrap();
    fs::remove_file(&link).unwrap();
    let program = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    let (rabbit, ledger) = (Rabbit::shared().await, Ledger::new(1));
    let feed = Feed::create(program, Mongo::shared().await, rabbit).await;
    let daemon = feed.start().await;
    let environment = fs::read_to_string(format!("/proc/{}/environ", daemon.pid())).unwrap();
    assert!(!environment.contains("DISPATCHER_MALLOC_CONFIGURED"), "it did execute itself");

    daemon.signal(Signal::SIGPIPE);

    ledger.write(&feed.commits, 3).await;
    daemon.assert_running();
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    assert!(daemon.terminate().await.success());
}
