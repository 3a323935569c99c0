//! Help, version, completions and mistakes on the command line.

use crate::program::{dispatcherd, finish};

#[tokio::test]
async fn every_command_has_help_with_an_example() {
    let commands = [
        "",
        "init",
        "check",
        "config",
        "status",
        "replay",
        "checkpoint",
        "checkpoint show",
        "checkpoint reset",
        "quarantine",
        "quarantine list",
        "quarantine redrive",
        "quarantine drop",
        "trace",
        "failed",
        "failed list",
        "failed redrive",
        "failed purge",
        "schema",
        "man",
        "completions",
    ];
    for command in commands {
        let words: Vec<_> = command.split_whitespace().chain(["--help"]).collect();
        let example = format!("\n  dispatcherd {command}");
        finish(&mut dispatcherd(&words)).await.assert(0, &["Example", &example]);
    }
}

#[tokio::test]
async fn the_version_lists_the_compiled_features() {
    let ran = finish(&mut dispatcherd(&["--version"])).await;
    ran.assert(
        0,
        &[env!("CARGO_PKG_VERSION"), "changestream, oplog, amqp, stream", "store-mongo", "tls"],
    );
    assert_eq!(ran.stdout.contains("stdout"), cfg!(feature = "stdout"));
    assert_eq!(ran.stdout.contains("store-file"), cfg!(feature = "store-file"));
}

#[tokio::test]
async fn completions_need_no_config() {
    for shell in ["bash", "zsh", "fish"] {
        let ran = finish(&mut dispatcherd(&["completions", shell])).await;
        ran.assert(0, &["redrive", "mongodb-uri"]);
    }
}

#[tokio::test]
async fn bad_usage_exits_2_and_names_the_mistake() {
    let mistakes: [(&[&str], &str); 8] = [
        (&["--databse", "shop"], "--database"),
        (&["--database"], "a value is required"),
        (&["replay", "--since", "yesterday"], "RFC 3339"),
        (&["replay", "--to-queue", "q", "--to-exchange", "x"], "cannot be used with"),
        (&["checkpoint", "reset"], "--to"),
        (&["quarantine", "redrive"], "<ID>"),
        (&["--config", "a.toml", "check", "--config=b.toml"], "both before and after"),
        (&[], "pass --mongodb-uri, set the variable MONGODB_URI"),
    ];
    for (args, text) in mistakes {
        finish(&mut dispatcherd(args)).await.assert(2, &[text]);
    }
}

#[tokio::test]
async fn a_misplaced_uri_is_not_repeated_with_its_password() {
    let uri = "amqp://app:s3cret@127.0.0.1";
    let mistakes: [&[&str]; 6] = [
        &[uri],
        &["--rabbit-uri", uri],
        &["replay", "--since", uri],
        &["--config", uri],
        &["--mongodb-uri", uri],
        &["--config", "amqp://app:with space s3cret@127.0.0.1"],
    ];
    for args in mistakes {
        let output = finish(&mut dispatcherd(args)).await.assert(2, &[]).output();
        assert!(!output.contains("s3cret"), "{output}");
    }
}
