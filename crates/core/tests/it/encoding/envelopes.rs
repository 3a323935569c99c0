use bson::DateTime;
use dispatcher_core::envelope::{cloudevents, masstransit};
use serde_json::{Value, json};

fn parsed(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap()
}

fn event() -> cloudevents::Head<'static> {
    cloudevents::Head { id: "1", source: "/a", event_type: "t", ..Default::default() }
}

#[test]
fn a_masstransit_envelope_has_the_members_that_masstransit_reads() {
    let [first, second] = ["1", "2"].map(masstransit::guid);
    let head = masstransit::Head {
        message_id: first,
        correlation_id: Some(second),
        message_types: &["urn:message:Shop:Paid", "urn:message:Shop:IEvent"],
        sent_time: Some(DateTime::from_millis(1)),
        headers: &[("a\"", json!("b")), ("n", json!(2))],
    };
    let expected = json!({
        "messageId": first.to_string(),
        "correlationId": second.to_string(),
        "messageType": ["urn:message:Shop:Paid", "urn:message:Shop:IEvent"],
        "sentTime": "1970-01-01T00:00:00.001Z",
        "headers": { "a\"": "b", "n": 2 },
        "message": { "total": 5 },
    });
    assert_eq!(parsed(&head.wrap(br#"{"total":5}"#)), expected);
}

#[test]
fn a_guid_stays_and_any_other_id_becomes_its_uuid_v5() {
    let guid = "bfce44f7-ce9c-4ee1-a81e-f8abdda6ab88";
    assert_eq!(masstransit::guid(guid).to_string(), guid);
    assert_eq!(masstransit::guid("c1:0").to_string(), "d7f08bfb-f1e6-57ce-95ac-98dc4b8a5886");
}

#[test]
fn exchanges_are_named_as_masstransit_names_them() {
    for (urn, exchange) in [
        ("urn:message:Shop.Orders:Paid", "Shop.Orders:Paid"),
        ("urn:message:Shop:Outer+Inner", "Shop:Outer-Inner"),
        ("urn:message:MassTransit:Fault[[Shop:Paid]]", "MassTransit:Fault--Shop:Paid--"),
        ("urn:message:Shop:Pair[[Shop:A],[Shop:B]]", "Shop:Pair--A::B--"),
        ("urn:message:Shop:Event[[Shop:Paid]]", "Shop:Event--Paid--"),
        ("urn:message:Shop:Event[[Shop.Orders:Paid]]", "Shop:Event--Shop.Orders:Paid--"),
        ("urn:message:A:Pair[[B:List[[A:X]]],[A:Y+Z]]", "A:Pair--B:List--A:X--::Y-Z--"),
        ("urn:message:A:Pair[[B:List[[B:X]]],[B:Y]]", "A:Pair--B:List--X--::B:Y--"),
        ("urn:message:Shop:Event[[Shop:Payé[]]]", "Shop:Event--Payé[]--"),
        ("urn:message:Shop:Outer[[]]+Inner[[Shop:A]]", "Shop:Outer-----Inner--A--"),
        ("urn:message:Event[[Shop:Paid]]", "Event--Shop:Paid--"),
        ("urn:message:Shop:Event[[Paid]]", "Shop:Event--Paid--"),
    ] {
        assert_eq!(masstransit::exchange(urn), exchange);
        assert_eq!(masstransit::urn(urn), urn);
        assert_eq!(masstransit::urn(masstransit::type_name(urn)), urn);
    }
}

#[test]
fn a_cloudevent_leaves_out_what_would_be_empty_or_unreadable() {
    let head = cloudevents::Head { time: Some(DateTime::MAX), ..event() };
    let expected = json!({
        "specversion": "1.0", "id": "1", "source": "/a", "type": "t",
        "datacontenttype": "application/json", "data": null,
    });
    assert_eq!(parsed(&head.wrap(b"null")), expected);
}

#[test]
fn characters_that_cloudevents_bans_are_percent_encoded() {
    let head =
        cloudevents::Head { id: "a\n", event_type: "å\u{85}", subject: "\u{ffff} ", ..event() };
    let body = parsed(&head.wrap(b"1"));
    assert_eq!([&body["id"], &body["type"], &body["subject"]], ["a%0A", "å%C2%85", "%EF%BF%BF "]);
}

#[test]
fn a_source_is_a_uri_reference_whatever_the_names() {
    assert_eq!(cloudevents::source(&["my_db", "å b/c.d"]), "/my_db/%C3%A5%20b%2Fc.d");
}
