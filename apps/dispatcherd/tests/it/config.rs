//! The layers, and config as people save it. Nothing here connects to a server.

use std::collections::BTreeMap;

use dispatcher_testkit::Scratch;

use crate::program::{Ran, dispatcherd, finish, with_config};

const CLEAN: &str = r#"[mongodb]
uri = "mongodb://127.0.0.1"

[rabbitmq]
uri = "amqp://127.0.0.1"

[feed]
database = "café"
collection = "commits"
exchange = "commits"
"#;

const SHOW: &[&str] = &["config", "--json"];

/// Each key's value and origin.
fn values(ran: &Ran) -> BTreeMap<String, (String, String)> {
    let rows = ran.assert(0, &[]).json();
    let row = |row: &serde_json::Value| {
        let [key, value, origin] =
            ["key", "value", "origin"].map(|f| row[f].as_str().unwrap().into());
        (key, (value, origin))
    };
    rows.as_array().unwrap().iter().map(row).collect()
}

#[tokio::test]
async fn each_layer_wins_over_those_below_it() {
    let (folder, more) = (Scratch::new("config"), Scratch::new("more"));
    let first = folder.write("first.toml", format!("{CLEAN}tenant = 'first'"));
    more.write("b.toml", "feed.tenant = 'b'");
    more.write("a.toml", "feed.tenant = 'a'");
    more.write("c.toml.bak", "not TOML");
    let mut command = dispatcherd(SHOW);
    let tenant = async |command: &mut _| values(&finish(command).await)["feed.tenant"].clone();

    command.env("DISPATCHERD_CONFIG", &first);
    assert_eq!(tenant(&mut command).await, ("first".into(), format!("file {}", first.display())));
    command.arg("--config").arg(&first).arg("--config").arg(more.path());
    assert_eq!(tenant(&mut command).await.0, "b");
    assert_eq!(tenant(command.env("TENANT", "")).await.0, "b");
    assert_eq!(
        tenant(command.env("TENANT", "007")).await,
        ("007".into(), "variable TENANT".into())
    );
    assert_eq!(tenant(command.env("DISPATCHERD_FEED__TENANT", "1e3")).await.0, "1e3");
    assert_eq!(tenant(command.arg("--tenant=0x7")).await, ("0x7".into(), "flag --tenant".into()));
}

#[tokio::test]
async fn every_flag_and_variable_of_the_node_tool_sets_its_key() {
    let settings = [
        ("mongodb-uri", "mongodb.uri", "mongodb+srv://cluster.example.test/"),
        ("rabbitmq-uri", "rabbitmq.uri", "amqp://127.0.0.1"),
        ("database", "feed.database", "shop"),
        ("collection", "feed.collection", "commits"),
        ("exchange", "feed.exchange", "events"),
        ("watch-mode", "feed.watch_mode", "oplog"),
        ("resume-collection", "feed.resume_collection", "state"),
        ("tenant", "feed.tenant", "007"),
        ("checkpoint-key", "feed.checkpoint_key", "key"),
    ];
    let [mut spaced, mut joined, mut variables] = [(); 3].map(|()| dispatcherd(SHOW));
    for (flag, _, value) in settings {
        spaced.args([&format!("--{flag}"), value]);
        joined.arg(format!("--{flag}={value}"));
        variables.env(flag.to_uppercase().replace('-', "_"), value);
    }
    // Kubernetes injects this one for a service called dispatcherd.
    variables.env("DISPATCHERD_PORT", "tcp://127.0.0.1:9464");
    for mut command in [spaced, joined, variables] {
        let values = values(&finish(&mut command).await);
        for (_, key, value) in settings {
            assert_eq!(values[key].0, value);
        }
    }
}

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved() {
    let read = async |bytes: Vec<u8>| {
        let values = values(&with_config(bytes, SHOW).await).into_iter();
        values.map(|(key, (value, _))| (key, value)).collect::<BTreeMap<_, _>>()
    };
    let clean = read(CLEAN.into()).await;
    assert_eq!(clean["feed.database"], "café");
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        format!("\u{feff}{CLEAN}").into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', " \t\n  ").into(),
        CLEAN.replace("= \"", "= \" ").replace("\"\n", "\u{a0}\"\n").into(),
        utf16,
    ] {
        assert_eq!(read(saved).await, clean);
    }
}

#[tokio::test]
async fn a_uri_and_its_file_replace_each_other_across_layers_only() {
    let folder = Scratch::new("config");
    let uri_file = folder.write("uri", "mongodb://127.0.0.1\n");
    let in_file = CLEAN.replace("uri = \"mongodb://127.0.0.1\"", "uri_file = 'uri'");
    let mut command = dispatcherd(SHOW);
    command.env("DISPATCHERD_CONFIG", folder.write("dispatcher.toml", &in_file));
    assert_eq!(
        values(&finish(&mut command).await)["mongodb.uri_file"].0,
        uri_file.to_str().unwrap()
    );

    finish(command.env("MONGODB_URI", "wrong")).await.assert(2, &["(variable MONGODB_URI)"]);
    finish(command.arg("--mongodb-uri=")).await.assert(0, &[]);
    folder.write("uri", " \n");
    finish(&mut command).await.assert(2, &["mongodb.uri_file", "it is empty"]);

    let both = in_file.replace("[mongodb]", "[mongodb]\nuri = 'mongodb://127.0.0.1'");
    with_config(both, SHOW).await.assert(2, &["both mongodb.uri ", "keep one"]);
}

#[tokio::test]
async fn choices_ignore_case_dashes_and_underscores() {
    let keys = "watch_mode = 'Change-Stream'\nordering = 'PIPELINED'\nstart = 'Beginning'\n\
                publish = 'Events'\nenvelope = 'cloud_events'\ndeclare_exchange = 'False'";
    with_config(format!("{CLEAN}{keys}"), SHOW).await.assert(0, &[]);
}

#[tokio::test]
async fn a_bad_key_or_value_exits_2_with_its_name_and_its_file() {
    for (line, texts) in [
        ("tennant = 'a'", ["unknown key feed.tennant", "nearest known key is feed.tenant"]),
        ("ttl = '2s'", ["unknown key feed.ttl", "lease.ttl"]),
        ("tenant = 7", ["feed.tenant = 7", "text in quotes"]),
        ("tenant = 007", ["not valid TOML at line 11", "text in quotes"]),
        ("tenant = “a”", ["line 11", "curly quotes"]),
        ("watch_mode = 'poll'", ["feed.watch_mode", "one of changeStream, oplog"]),
        ("declare_exchange = 'yes'", ["feed.declare_exchange", "true or false"]),
        ("max_in_flight = 0", ["feed.max_in_flight", "above zero"]),
        ("checkpoint_interval = 250", ["feed.checkpoint_interval", "with its unit"]),
        ("start = '01/02/2024'", ["feed.start", "RFC 3339"]),
        ("routing_key = '{stream}'", ["feed.routing_key", "streamId"]),
        ("envelope = 'magicbus'", ["feed.envelope", "events only"]),
        ("resume_collection = 'commits'", ["feed.resume_collection", "its own checkpoint"]),
        ("publish = 'changes'\nwatch_mode = 'oplog'", ["feed.watch_mode", "change stream"]),
        ("publish = 'changes'\non_poison = 'quarantine'", ["feed.on_poison", "halt"]),
        ("[lease]\nttl = '1ms'", ["lease.ttl", "at least 100ms"]),
        ("watch_mode = ['oplog']", ["feed.watch_mode", "not a list"]),
        ("tenant = ['']", ["feed.tenant", "text in quotes"]),
        ("[http]\nlisten = 9464", ["http.listen", "an address and a port"]),
        ("[http]\nlisten = '9464'", ["http.listen", "an address and a port"]),
        ("[rabbitmq.tls]\nca_file = 'ca.pem'", ["rabbitmq.tls.ca_file", "amqps://"]),
    ] {
        let ran = with_config(format!("{CLEAN}{line}"), SHOW).await;
        ran.assert(2, &texts).assert(2, &["dispatcher.toml"]);
    }
}

#[tokio::test]
async fn a_bad_variable_or_flag_is_named_as_the_origin() {
    let folder = Scratch::new("config");
    let file = folder.write("dispatcher.toml", CLEAN);
    for (name, text) in [
        ("WATCH_MODE", "feed.watch_mode"),
        ("MONGODB_URI", "mongodb.uri"),
        ("RABBITMQ_URI", "rabbitmq.uri"),
        ("DISPATCHERD_LEASE__TTL", "lease.ttl"),
        ("DISPATCHERD_LEASE__TLL", "nearest known key is lease.ttl"),
    ] {
        let ran = finish(dispatcherd(SHOW).env("DISPATCHERD_CONFIG", &file).env(name, "x")).await;
        let said = |text: &str| ran.assert(2, &[]).stderr.contains(text);
        assert!(said(text) && said(&format!("(variable {name})")), "{ran:?}");
    }
    with_config(CLEAN, &["config", "--database", "a.b"]).await.assert(2, &["(flag --database): "]);
}

#[tokio::test]
async fn a_file_that_cannot_be_config_is_refused_with_the_cause() {
    let folder = Scratch::new("config");
    let huge = folder.write("huge.toml", "");
    std::fs::File::options().write(true).open(&huge).unwrap().set_len(1 << 36).unwrap();
    let latin1 = folder.write("latin1.toml", b"[feed]\ntenant = 'caf\xe9'");
    let deep = folder.write("deep.toml", format!("a = {}", "[".repeat(100_000)));
    for (path, cause) in [
        (folder.path().join("missing.toml"), "No such file"),
        (latin1.join("below.toml"), "Not a directory"),
        (huge, "larger than 1 MiB"),
        (latin1, "line 2 is not UTF-8"),
        (deep, "not valid TOML"),
    ] {
        let ran = finish(dispatcherd(&["--config"]).arg(&path)).await;
        ran.assert(2, &[path.to_str().unwrap(), cause]);
    }
}

#[tokio::test]
async fn feeds_that_would_share_a_checkpoint_are_refused() {
    let config = format!("{CLEAN}[feeds.a]\n[feeds.b]\ncollection = 'other'\n");
    with_config(&config, SHOW).await.assert(2, &["\"a\" and \"b\"", "checkpoint_key"]);

    let config = config + "checkpoint_key = 'b'";
    with_config(&config, SHOW).await.assert(0, &[]);
    with_config(&config, &["status", "--feed", "c"]).await.assert(2, &["choose from a, b"]);
    with_config(&config, &["replay"]).await.assert(2, &["pass --feed"]);
}

#[tokio::test]
async fn a_variable_finds_a_named_feed_whatever_its_case_and_dashes() {
    let folder = Scratch::new("config");
    let file = folder.write("dispatcher.toml", format!("{CLEAN}[feeds.Acme-eu]\ntenant = 'file'"));
    let mut command = dispatcherd(SHOW);
    command.env("DISPATCHERD_CONFIG", file).env("DISPATCHERD_FEEDS__ACME_EU__TENANT", "007");
    assert_eq!(values(&finish(&mut command).await)["feeds.Acme-eu.tenant"].0, "007");
}

#[tokio::test]
async fn a_pool_too_small_for_the_feeds_is_refused() {
    let args = ["config", "--mongodb-uri", "mongodb://127.0.0.1/?maxPoolSize=1"];
    with_config(CLEAN, &args).await.assert(2, &["maxPoolSize=1", "raise it to 6"]);

    let feeds = (0..16).map(|n| format!("\n[feeds.f{n}]\ncheckpoint_key = \"{n}\"\n"));
    let many = format!("{CLEAN}{}", feeds.collect::<String>());
    let args = ["config", "--mongodb-uri", "mongodb://127.0.0.1/?maxPoolSize=17"];
    with_config(&many, &args).await.assert(2, &["keep 17 waiting", "raise it to 36"]);
}

#[tokio::test]
async fn no_password_is_shown_however_the_uri_is_broken() {
    for login in [
        "app:s3cret",
        "app:s3cret@x",
        "app:s3cret/x",
        "app:s3cret?x",
        "app:x#s3cret",
        "app:x s3cret%",
    ] {
        for scheme in ["mongodb://", "amqp://"] {
            let config = CLEAN.replace(scheme, &format!("{scheme}{login}@"));
            for config in
                [config.clone(), config.replace("1\"\n", "1\n"), config.replace("uri", "url")]
            {
                let output = with_config(config, &["config"]).await.output();
                assert!(
                    output.contains("dispatcher.toml") && !output.contains("s3cret"),
                    "{output}"
                );
            }
        }
    }
}

#[tokio::test]
async fn an_adapter_works_or_is_named_as_a_missing_feature() {
    for (line, feature, compiled) in [
        ("publisher = 'stdout'", "`stdout`", cfg!(feature = "stdout")),
        ("checkpoint_file = 'feed.json'", "`store-file`", cfg!(feature = "store-file")),
    ] {
        let ran = with_config(format!("{CLEAN}{line}"), SHOW).await;
        if compiled {
            ran.assert(0, &[])
        } else {
            ran.assert(2, &["Cargo feature", feature])
        };
    }
}
