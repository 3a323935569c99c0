//! Follows each guide on real servers.

use std::fs;

use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, RabbitOptions, eventually};

use crate::output::missing_line;
use crate::root;
use crate::shell::Shell;
use crate::steps::{Action, Step, steps};

/// These need systemd, a container engine or the Node tool.
const NOT_FOLLOWED: [&str; 2] = ["docs/guides/deploying.md", "docs/guides/migrating.md"];

macro_rules! followed {
    ($($test:ident: $page:literal,)*) => {
        const FOLLOWED: &[&str] = &[$($page),*];
        $(
            #[tokio::test]
            async fn $test() {
                follow($page).await;
            }
        )*
    };
}

followed! {
    the_readme_quick_start_works: "README.md",
    the_event_store_guide_works: "docs/guides/event-store.md",
    the_outbox_guide_works: "docs/guides/outbox.md",
    the_guide_to_keeping_a_copy_works: "docs/guides/keep-a-copy.md",
    the_live_queries_guide_works: "docs/guides/live-queries.md",
    the_consuming_guide_works: "docs/guides/consuming.md",
    the_embedding_guide_works: "docs/guides/embedding.md",
    the_operating_guide_works: "docs/guides/operating.md",
    the_guide_to_many_tenants_works: "docs/guides/many-tenants.md",
    the_guide_to_rabbitmq_streams_works: "docs/guides/streams.md",
}

#[test]
fn no_guide_is_left_untested_by_accident() {
    for entry in fs::read_dir(root().join("docs/guides")).unwrap() {
        let page = format!("docs/guides/{}", entry.unwrap().file_name().display());
        if page.ends_with(".md") && !FOLLOWED.contains(&page.as_str()) {
            assert!(NOT_FOLLOWED.contains(&page.as_str()), "add {page} to `followed!`");
            let markdown = fs::read_to_string(root().join(&page)).unwrap();
            assert!(!markdown.contains("```rust"), "nothing compiles the Rust in {page}");
        }
    }
}

async fn follow(page: &str) {
    let markdown = fs::read_to_string(root().join(page)).unwrap();
    let steps = steps(&markdown).unwrap_or_else(|why| panic!("{page}, {why}"));
    assert!(steps.iter().any(|step| step.action == Action::Expect), "{page} shows no output");

    // The other guides show that they need no plug-in.
    let needs_streams = markdown.contains("$STREAM_URI");
    let options = if needs_streams { RabbitOptions::new().streams() } else { RabbitOptions::new() };
    let (mongo, rabbit) = tokio::join!(Mongo::start(MongoOptions::new()), Rabbit::start(options));
    let mut servers = vec![("MONGODB_URI", mongo.uri()), ("RABBITMQ_URI", rabbit.uri())];
    servers.extend(needs_streams.then(|| ("STREAM_URI", rabbit.stream_uri())));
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
