//! Kills, cut links and takeovers under load leave each commit in the stream once, and in order.

use std::time::Duration;

use dispatcher_testkit::{Daemon, Ledger, Mongo, Proxy, Rabbit, RabbitOptions, Signal, eventually};

use super::{Stream, shared_feed};
use crate::delivery::{Mode, stop};

/// How an owner's turn ends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Kill,
    /// It is killed while the broker holds messages whose confirms it has not seen.
    KillBeforeConfirms,
    /// It is frozen, and runs again once its successor has published.
    Freeze,
    Stop,
}

#[tokio::test]
async fn twenty_kills_with_cut_links_and_takeovers_leave_each_commit_once_and_in_order() {
    let kills = [End::Kill, End::KillBeforeConfirms].repeat(5);
    let ends = [&kills[..], &[End::Freeze, End::Stop], &kills].concat();
    survive(Mode::ChangeStream, None, &ends).await;
}

#[tokio::test]
async fn each_partition_of_a_super_stream_has_its_commits_once_and_in_order() {
    let ends = [End::KillBeforeConfirms, End::Kill, End::Freeze, End::KillBeforeConfirms];
    survive(Mode::ChangeStream, Some(3), &ends).await;
}

#[tokio::test]
async fn a_feed_of_the_oplog_repeats_nothing_either() {
    survive(Mode::Oplog, None, &[End::KillBeforeConfirms, End::Kill]).await;
}

#[tokio::test]
async fn a_replicated_stream_has_each_commit_once_after_its_leader_is_killed() {
    let cluster = RabbitOptions::new().streams().three_nodes();
    let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::start(cluster));
    let mut feed = Mode::ChangeStream.feed(mongo, &rabbit).await;
    let stream = Stream::of(&mut feed, &rabbit, None);
    let (links, ledger) = (rabbit.stream_proxies(), Ledger::new(20));
    let uris = Vec::from_iter(links.iter().map(|link| rabbit.stream_uri_via(link)));
    let _owner = feed.set("rabbitmq.stream_uri", uris).set("feed.start", "now").start().await;
    let load = ledger.load(&feed.commits, Duration::from_millis(5));
    wait_for_new_commits(&stream, &ledger).await;

    let leader = connected_node(&links).await;
    lose_confirms(&links[leader]).await;
    rabbit.kill_node(leader).await;
    replace(&links[leader]);

    wait_for_new_commits(&stream, &ledger).await;
    assert_ne!(connected_node(&links).await, leader);
    load.stop().await;
    stream.assert_exactly_once(&feed, &ledger).await;
}

/// Each owner loses its link once, and then ends as `ends` says while the next one waits.
async fn survive(mode: Mode, partitions: Option<u16>, ends: &[End]) {
    let ((mut feed, stream), rabbit) =
        (shared_feed(mode, partitions).await, Rabbit::shared().await);
    let (link, ledger) = (rabbit.stream_proxy(), Ledger::new(20));
    feed.set("rabbitmq.stream_uri", rabbit.stream_uri_via(&link));
    feed.set("lease.ttl", "1s").set("feed.start", "now");
    let mut owner = feed.start().await;
    let load = ledger.load(&feed.commits, Duration::from_millis(5));
    wait_for_new_commits(&stream, &ledger).await;

    for (turn, &end) in ends.iter().enumerate() {
        if turn % 3 == 0 {
            lose_messages(&link).await;
        } else {
            lose_confirms(&link).await;
        }
        replace(&link);
        wait_for_new_commits(&stream, &ledger).await;

        if end == End::KillBeforeConfirms {
            lose_confirms(&link).await;
        }
        match end {
            End::Kill | End::KillBeforeConfirms => owner.kill().await,
            End::Freeze => owner.signal(Signal::SIGSTOP),
            End::Stop => stop(&owner).await,
        }
        link.heal();
        let successor = feed.spawn();
        successor.wait_for_metric("leader", 1.0).await;
        wait_for_new_commits(&stream, &ledger).await;
        match end {
            End::KillBeforeConfirms => successor.wait_for_output("already in the stream").await,
            End::Freeze => thaw(&owner).await,
            End::Kill | End::Stop => {}
        }
        owner = successor;
    }
    load.stop().await;

    stream.assert_exactly_once(&feed, &ledger).await;
    assert!(link.counts().cut >= ends.len() as u64, "{:?}", link.counts());
}

/// Waits until the stream has commits that were written after this call.
async fn wait_for_new_commits(stream: &Stream, ledger: &Ledger) {
    stream.wait_for(ledger.written() + 10).await;
}

/// The index of the one link that is in use, which leads to the stream's leader.
async fn connected_node(links: &[Proxy]) -> usize {
    eventually("a connection to one node", async || {
        let open = Vec::from_iter((0..links.len()).filter(|node| links[*node].counts().open > 0));
        if let [node] = open[..] { Ok(node) } else { Err(open) }
    })
    .await
}

/// Returns once messages have been sent that the broker never gets.
async fn lose_messages(link: &Proxy) {
    let before = link.counts().swallowed;
    link.swallow();
    // That is more than the confirms and queries that can be on their way.
    eventually("lost messages", async || link.counts().swallowed > before + 2000).await;
}

/// Returns once the broker has answered a message, and the feed has not learnt of it.
async fn lose_confirms(link: &Proxy) {
    let before = link.counts().swallowed;
    link.swallow_replies();
    // That is more than a heartbeat or the answer to a query.
    eventually("lost confirms", async || link.counts().swallowed > before + 60).await;
}

fn replace(link: &Proxy) {
    link.heal();
    link.cut();
}

async fn thaw(former_owner: &Daemon) {
    former_owner.signal(Signal::SIGCONT);
    eventually("it to stand by", async || former_owner.metric("leader").await == 0.0).await;
    stop(former_owner).await;
}
