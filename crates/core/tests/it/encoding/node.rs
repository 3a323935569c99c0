use bson::{Bson, DateTime};
use dispatcher_core::json::JsonStyle::Node;
use dispatcher_core::json::to_json;
use dispatcher_testkit::Mutator;

use super::{COMMIT_ROWS, NODE_ROWS, framed, rows, written};

/// Checks every row, so that one failure does not hide the next.
fn assert_rows_match(file: &str, count: usize) {
    let rows = rows(file);
    assert_eq!(rows.len(), count);
    let mismatches = rows.iter().filter_map(|row| {
        let ours = to_json(&row.document, Node).map(|json| String::from_utf8(json).unwrap());
        (ours.as_ref() != Ok(&row.json)).then(|| format!("{}: {ours:?} ≠ {}", row.name, row.json))
    });
    assert_eq!(mismatches.collect::<Vec<_>>(), [""; 0]);
}

fn text(fields: &[u8]) -> String {
    String::from_utf8(to_json(&framed(fields), Node).unwrap()).unwrap()
}

#[test]
fn every_bson_type_matches_node_byte_for_byte() {
    assert_rows_match(NODE_ROWS, 53);
}

#[test]
fn every_tapeworm_commit_matches_node_byte_for_byte() {
    assert_rows_match(COMMIT_ROWS, 4);
}

#[test]
fn undefined_leaves_no_comma_in_a_document_and_is_null_in_an_array() {
    assert_eq!(text(b"\x06a\0\x0ab\0\x06c\0\x0ad\0\x06e\0"), r#"{"b":null,"d":null}"#);
    assert_eq!(written(Bson::Undefined, Node), "null");
}

#[test]
fn a_key_that_is_not_utf8_gets_the_replacement_character() {
    assert_eq!(text(b"\x0aa\xff\"\0\x08b\0\x01"), "{\"a\u{fffd}\\\"\":null,\"b\":true}");
}

#[test]
fn a_db_pointer_reads_as_a_dbref() {
    let pointer = |namespace: &[u8]| {
        let length = (namespace.len() as i32 + 1).to_le_bytes();
        text(&[b"\x0cv\0", &length[..], namespace, &[0], &[0xab; 12]].concat())
    };
    let id = "ab".repeat(12);
    assert_eq!(pointer(b"a.b"), format!(r#"{{"v":{{"$ref":"b","$id":"{id}","$db":"a"}}}}"#));
    assert_eq!(pointer(b"a.b.c"), format!(r#"{{"v":{{"$ref":"a.b.c","$id":"{id}"}}}}"#));
}

#[test]
fn any_text_is_escaped_as_serde_json_escapes_it() {
    let mut mutator = Mutator::new(1);
    // Long text is scanned in blocks, so each byte is tried on both sides of a block's edge.
    let placed = (0..128u8)
        .flat_map(|byte| (30..35).map(move |at| format!("{}{}x", "x".repeat(at), byte as char)));
    for text in placed.chain((0..5000).map(|_| mutator.text())) {
        assert_eq!(written(&text, Node), serde_json::to_string(&text).unwrap());
    }
}

#[test]
fn any_finite_double_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(2);
    for number in (0..20_000).map(|_| f64::from_bits(rng.u64(..))).filter(|n| n.is_finite()) {
        assert_eq!(written(number, Node).parse(), Ok(number));
    }
}

#[test]
fn any_date_of_four_digit_years_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(3);
    let around_2000 = (10_000..12_000).map(|day| day * 86_400_000 - 1);
    let any = (0..20_000).map(|_| rng.i64(-62_167_219_200_000..253_402_300_800_000));
    for date in around_2000.chain(any).map(DateTime::from_millis) {
        let json = written(date, Node);
        assert_eq!(json.len(), r#""2026-04-16T12:00:00.000Z""#.len());
        assert_eq!(DateTime::parse_rfc3339_str(json.trim_matches('"')).unwrap(), date);
    }
}
