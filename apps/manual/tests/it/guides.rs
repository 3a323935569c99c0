//! Follows each guide on real servers.

use std::fs;

use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, RabbitOptions, eventually};

use crate::output::missing_line;
use crate::root;
use crate::shell::Shell;
use crate::steps::{Action, Step, steps};

#[tokio::test]
async fn the_readme_quick_start_works() {
    follow("README.md").await;
}

#[tokio::test]
async fn the_event_store_guide_works() {
    follow("docs/guides/event-store.md").await;
}

#[tokio::test]
async fn the_live_queries_guide_works() {
    follow("docs/guides/live-queries.md").await;
}

#[tokio::test]
async fn the_consuming_guide_works() {
    follow("docs/guides/consuming.md").await;
}

#[tokio::test]
async fn the_embedding_guide_works() {
    follow("docs/guides/embedding.md").await;
}

#[tokio::test]
async fn the_operating_guide_works() {
    follow("docs/guides/operating.md").await;
}

async fn follow(page: &str) {
    let markdown = fs::read_to_string(root().join(page)).unwrap();
    let steps = steps(&markdown).unwrap_or_else(|why| panic!("{page}, {why}"));
    assert!(steps.iter().any(|step| step.action == Action::Expect), "{page} shows no output");

    let (mongo, rabbit) =
        tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::start(RabbitOptions::new()));
    let servers = [("MONGODB_URI", mongo.uri()), ("RABBITMQ_URI", rabbit.uri())];
    let mut shell = Shell::start(&servers).await;

    for (index, Step { line, action, text }) in steps.iter().enumerate() {
        let place = format!("{page}:{line}");
        match action {
            Action::Run => assert!(shell.run(text).await, "{place}: a command failed:\n{text}"),
            Action::RunAndFail => assert!(!shell.run(text).await, "{place}: none failed:\n{text}"),
            Action::Write(path) => assert!(shell.write(path, text).await, "{place}: no {path}"),
            Action::Expect => eventually(&place, async || shows(&shell, text)).await,
            Action::Retry => {
                let shown = steps.get(index + 1).filter(|next| next.action == Action::Expect);
                let shown = shown.unwrap_or_else(|| panic!("{place}: no text block follows"));
                eventually(&place, async || {
                    shell.run(text).await;
                    shows(&shell, &shown.text)
                })
                .await;
            }
        }
    }
    // With --nocapture, this helps to bring a guide up to date.
    println!("{}", shell.transcript());
}

fn shows(shell: &Shell, shown: &str) -> Result<(), String> {
    missing_line(shown, &shell.output()).map_or(Ok(()), |line| Err(format!("not printed: {line}")))
}
