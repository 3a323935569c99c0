//! Named pipes, devices and folders where a file is expected.

use std::path::PathBuf;
use std::process::Command;

use dispatcher_testkit::Scratch;

use crate::program::{DISPATCHERD, dispatcherd, finish, run, shared_feed};

fn named_pipe(folder: &Scratch, name: &str) -> PathBuf {
    let path = folder.path().join(name);
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    path
}

#[tokio::test]
async fn a_file_that_is_read_again_must_be_a_regular_one() {
    let ((feed, _), folder) = (shared_feed().await, Scratch::new("special"));
    for path in [named_pipe(&folder, "pipe"), "/dev/zero".into(), folder.path().to_owned()] {
        let path = path.to_str().unwrap();
        for (key, (other_key, other_value)) in [
            ("mongodb.uri_file", ("mongodb.uri", "")),
            ("rabbitmq.uri_file", ("rabbitmq.uri", "")),
            ("rabbitmq.tls.ca_file", ("rabbitmq.uri", "amqps://127.0.0.1:1")),
        ] {
            let mut feed = feed.clone();
            feed.set(key, path).set(other_key, other_value);
            for command in [&[][..], &["check"], &["config"]] {
                run(&feed, command).await.assert(2, &[key, path, "not a regular file"]);
            }
        }
    }
}

#[cfg(feature = "store-file")]
#[tokio::test]
async fn a_checkpoint_file_that_is_a_pipe_is_named() {
    let ((mut feed, _), folder) = (shared_feed().await, Scratch::new("special"));
    let pipe = named_pipe(&folder, "checkpoint");
    feed.set("feed.checkpoint_file", pipe.to_str());

    run(&feed, &["check"]).await.assert(1, &[pipe.to_str().unwrap(), "not a regular file"]);
}

#[tokio::test]
async fn the_config_may_come_through_a_pipe_and_one_with_no_writer_is_named() {
    let ((feed, _), folder) = (shared_feed().await, Scratch::new("special"));
    folder.write("config", feed.config());
    let pipe = named_pipe(&folder, "pipe");
    for script in [
        r#"cat config | "$0" config --config /dev/stdin"#,
        r#"cat config | "$0" config --config /dev/fd/3 --config /dev/null 3<&0"#,
        r#"cat config >pipe & exec "$0" config --config pipe"#,
    ] {
        let mut shell = Command::new("sh");
        shell.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        shell.current_dir(folder.path()).args(["-c", script, DISPATCHERD]);
        finish(&mut shell).await.assert(0, &[&feed.exchange]);
    }

    let ran = finish(dispatcherd(&["--config"]).arg(&pipe)).await;
    ran.assert(2, &[pipe.to_str().unwrap(), "no program opened it", "name a regular file"]);
    finish(&mut dispatcherd(&["--config", "/dev/zero"])).await.assert(2, &["larger than 1 MiB"]);
}
