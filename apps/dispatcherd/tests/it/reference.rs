//! The reference pages, the schema and the man page, against what the program really has.

use dispatcher_testkit::Reference;
use serde_json::{Value, json};

use crate::program::{DISPATCHERD, dispatcherd, finish, shared_feed};

const NOTHING: [&str; 0] = [];

async fn schema() -> Value {
    finish(&mut dispatcherd(&["schema"])).await.assert(0, &[]).json()
}

#[tokio::test]
async fn the_reference_has_every_key_command_flag_and_metric() {
    assert_eq!(Reference::read(&["configuration.md"]).missing_keys(DISPATCHERD), NOTHING);
    let commands = Reference::read(&["commands.md", "configuration.md"]);
    assert_eq!(commands.missing_arguments(DISPATCHERD), NOTHING);

    let (feed, _) = shared_feed().await;
    let (_, page) = feed.start().await.get("/metrics").await.unwrap();
    assert_eq!(Reference::read(&["metrics.md"]).missing_metrics(&page), NOTHING);
}

#[test]
fn what_a_page_lacks_is_found() {
    let nothing = Reference::read(&[]);
    let (keys, arguments) =
        (nothing.missing_keys(DISPATCHERD), nothing.missing_arguments(DISPATCHERD));
    assert!(keys.contains(&"rabbitmq.tls.ca_file".into()), "{keys:?}");
    for argument in ["--to-queue", "--force", "quarantine drop"] {
        assert!(arguments.contains(&argument.into()), "{arguments:?}");
    }
    assert_eq!(nothing.missing_metrics("# TYPE sent counter\n"), ["sent_total"]);
}

#[tokio::test]
async fn the_schema_gives_each_kind_of_key_its_type_and_default() {
    let schema = schema().await;
    let feed = &schema["properties"]["feed"];
    let key = |name: &str| &feed["properties"][name];
    assert_eq!(feed["additionalProperties"], false);
    assert_eq!(key("ordering")["anyOf"][0]["enum"], json!(["stream", "keyed", "pipelined"]));
    assert_eq!(key("on_poison")["default"], "halt");
    assert_eq!(key("max_in_flight")["anyOf"][0], json!({ "type": "integer", "minimum": 1 }));
    assert_eq!(key("max_in_flight")["default"], 1024);
    assert_eq!(key("declare_exchange")["default"], true);
    assert_eq!(key("max_message_size")["type"], json!(["string", "integer"]));
    let duration =
        regex::Regex::new(key("checkpoint_interval")["pattern"].as_str().unwrap()).unwrap();
    assert!(duration.is_match("1m 30s") && !duration.is_match("250"));
    assert_eq!(schema["properties"]["feeds"]["additionalProperties"]["$ref"], "#/properties/feed");
}

#[cfg(feature = "store-file")]
#[tokio::test]
async fn the_published_schema_is_the_programs_own_and_describes_every_key() {
    fn assert_described(name: &str, schema: &Value) {
        match schema["properties"].as_object() {
            Some(members) => members.iter().for_each(|(name, key)| assert_described(name, key)),
            None => assert!(schema["description"].is_string(), "{name} has no description"),
        }
    }
    let published: Value = crate::deploy::read("deploy/dispatcher.schema.json").parse().unwrap();
    let fix = "cargo run --all-features --bin dispatcherd schema > deploy/dispatcher.schema.json";
    assert!(published == schema().await, "the schema has changed; run: {fix}");
    assert_described("the config", &published);
}

#[tokio::test]
async fn the_man_page_has_the_commands_with_their_flags_and_examples() {
    let texts = [
        ".TH dispatcherd 1",
        ".SS \"dispatcherd checkpoint reset\"",
        r"\-\-to\-queue",
        "Exit status",
    ];
    finish(&mut dispatcherd(&["man"])).await.assert(0, &texts);
}
