//! The signals that an operator or a terminal sends.

use dispatcher_testkit::{
    Commit, Feed, Ledger, Process, Scratch, Signal, Terminal, eventually, unique,
};

use crate::program::{DISPATCHERD, dispatcherd, run, shared_feed};

async fn assert_lease_is_released(feed: &Feed) {
    let status = run(feed, &["status", "--json"]).await.json();
    assert!(status[0]["owner"].is_null(), "{status}");
}

#[tokio::test]
async fn the_daemon_logs_a_signal_that_means_nothing_and_stops_cleanly_on_sigquit() {
    let (mut feed, rabbit) = shared_feed().await;
    let (daemon, ledger) = (feed.set("lease.ttl", "60s").start().await, Ledger::new(2));

    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_output("reloaded the config").await;
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM] {
        daemon.signal(signal);
        daemon.wait_for_output(&format!("ignoring {signal}")).await;
    }
    ledger.write(&feed.commits, 3).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;

    daemon.signal(Signal::SIGQUIT);
    assert!(daemon.wait().await.success());
    assert_lease_is_released(&feed).await;
}

#[tokio::test]
async fn the_daemon_goes_on_when_its_terminal_closes() {
    let (mut feed, rabbit) = shared_feed().await;
    feed.set("lease.ttl", "60s").set("feed.start", "beginning");
    let (ledger, folder, terminal) = (Ledger::new(2), Scratch::new("config"), Terminal::open());
    let config = folder.write("dispatcher.toml", feed.config());
    let daemon = Process::spawn(terminal.command(DISPATCHERD, 2).arg("--config").arg(config));
    let consumer = rabbit.consume(&feed.queue);
    ledger.write(&feed.commits, 3).await;
    ledger.assert_delivered(&consumer).await;

    terminal.hang_up(&daemon);

    ledger.write(&feed.commits, 3).await;
    daemon.assert_running();
    ledger.assert_delivered(&consumer).await;
    assert!(daemon.terminate().await.success());
    assert_lease_is_released(&feed).await;
}

#[tokio::test]
async fn a_replay_ends_with_its_terminal_and_goes_on_if_it_has_none() {
    let (mut feed, rabbit) = shared_feed().await;
    let (amqp, exchange, folder) =
        (rabbit.client().await, unique("unbound"), Scratch::new("config"));
    // With no queue, the message is held and the replay does not end by itself.
    amqp.declare_exchange(&exchange, "headers").await;
    feed.commits.insert_one(Commit::new("s", 0).build()).await.unwrap();
    let config = folder.write("dispatcher.toml", feed.set("feed.exchange", &*exchange).config());
    let terminal = Terminal::open();
    let attached =
        Process::spawn(terminal.command(DISPATCHERD, 1).args(["replay", "--config"]).arg(&config));
    let detached = Process::spawn(dispatcherd(&["replay", "--config"]).arg(&config));
    for replay in [&attached, &detached] {
        eventually("the message to be held", async || replay.stderr().contains("no queue")).await;
    }

    terminal.hang_up(&attached);
    detached.signal(Signal::SIGHUP);

    assert_eq!(attached.wait().await.code(), Some(1));
    detached.wait_for_output("ignoring SIGHUP").await;
    amqp.bind(&feed.queue, &exchange, "").await;
    assert!(detached.wait().await.success());
    assert_eq!(amqp.count(&feed.queue).await, 1);
}
