//! A halt can be read where the feed's log cannot.

use dispatcher_testkit::{Commit, Scratch};

use crate::program::{run, shared_feed};

#[tokio::test]
async fn status_and_check_show_why_a_feed_halted_until_it_starts_again() {
    let folder = Scratch::new("checkpoint");
    for file in [String::new(), folder.path().join("feed.json").display().to_string()] {
        let (mut feed, _) = shared_feed().await;
        let elsewhere = feed.set("feed.checkpoint_file", file).clone();
        let daemon = feed.set("feed.max_message_size", "1KiB").start().await;
        let large = Commit::new("s", 0).set("id", "$large").size(2000);
        feed.commits.insert_one(large.build()).await.unwrap();
        assert_eq!(daemon.wait().await.code(), Some(1));

        let cause = ["halted at", "cannot publish \"$large\"", "raise max_message_size"];
        let status = run(&elsewhere, &["status", "--json"]).await;
        assert_eq!(status.assert(1, &cause).json()[0]["phase"], "halted");
        // The cause may be gone, and a failing check could keep the feed from starting.
        run(&elsewhere, &["check"]).await.assert(0, &cause).assert(0, &["WARN"]);
        run(&elsewhere, &["checkpoint", "show"]).await.assert(0, &cause[..2]);

        let daemon = elsewhere.start().await;
        daemon.wait_for_metric("published_total", 1.0).await;
        for command in ["status", "check"] {
            assert!(!run(&elsewhere, &[command]).await.assert(0, &[]).output().contains("halted"));
        }
    }
}
