use bson::doc;
use dispatcher_runtime::encode::Template;
use dispatcher_testkit::Mutator;

use super::{commits, only_message};

const ALL: &str =
    "{database}.{collection}.{partitionId}.{streamId}.{aggregateType}.{eventType}.{tenant}.{{å}}";

#[test]
fn each_placeholder_is_filled_and_a_missing_value_is_empty() {
    let encoder = || commits().routing_key(ALL.parse().unwrap());
    let commit = doc! { "partitionId": "p", "streamId": "{tenant}", "events": [{ "type": "a.b" }] };
    let key = only_message(encoder().tenant("007"), commit).routing_key;
    assert_eq!(key, "shop.commits.p.{tenant}.a.a.b.007.{å}");
    assert_eq!(only_message(encoder(), doc! {}).routing_key, "shop.commits......{å}");
}

#[test]
fn a_bad_template_names_the_place_and_the_fix() {
    for (template, message) in [
        ("{streamid}", "{streamid} is not a placeholder; use one of {database}, {collection}"),
        ("{/meta/}", "{/meta/} names no field: a field's name is empty"),
        ("å{tenant", "the { at character 2 is never closed; add a }, or write {{ for"),
        ("{a{tenant}", "the { at character 1 is never closed"),
        ("{tenant}}", "the } at character 9 closes nothing; remove it, or write }} for"),
        (&"x".repeat(256), "the fixed text is 256 bytes long, and the limit is 255"),
    ] {
        let error = template.parse::<Template>().unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_damaged_template_is_refused_or_prints_as_it_was_written() {
    let mut mutator = Mutator::new(1);
    let (original, mut accepted) = (format!("{ALL}.{{/a~1b/0}}"), 0);
    for _ in 0..10_000 {
        let source = String::from_utf8_lossy(&mutator.bytes(original.as_bytes())).into_owned();
        if let Ok(template) = source.parse::<Template>() {
            assert_eq!(template.to_string(), source);
            accepted += 1;
        }
    }
    assert!((100..9_900).contains(&accepted), "{accepted}");
}
