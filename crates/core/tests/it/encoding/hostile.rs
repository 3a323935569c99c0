use bson::{RawDocumentBuf, rawdoc};
use dispatcher_core::json::{JsonStyle, to_json};
use dispatcher_core::raw::{Error, MAX_DEPTH};
use dispatcher_testkit::Mutator;

use super::{COMMIT_ROWS, NODE_ROWS, STYLES, framed, rows};

/// `levels` documents or arrays, each the only field of the one before.
fn nested(kind: u8, levels: usize) -> RawDocumentBuf {
    let mut fields = Vec::new();
    for inside in (0..levels - 1).rev() {
        fields.extend([kind, b'0', 0]);
        fields.extend((5 + 8 * inside as i32).to_le_bytes());
    }
    fields.resize(fields.len() + levels - 1, 0);
    framed(&fields)
}

#[test]
fn the_depth_limit_is_exact_and_fits_a_small_stack() {
    let check = || {
        for (kind, style) in [3, 4].into_iter().flat_map(|kind| STYLES.map(|s| (kind, s))) {
            assert!(to_json(&nested(kind, MAX_DEPTH), style).is_ok());
            assert_eq!(to_json(&nested(kind, MAX_DEPTH + 1), style), Err(Error::TooDeep));
            assert_eq!(to_json(&nested(kind, 100_000), style), Err(Error::TooDeep));
        }
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_scope_counts_as_a_level() {
    let mut document = framed(&[]);
    for _ in 0..MAX_DEPTH {
        let length = (document.as_bytes().len() as i32 + 9).to_le_bytes();
        document =
            framed(&[b"\x0fv\0", &length[..], b"\x01\0\0\0\0", document.as_bytes()].concat());
    }
    for style in STYLES {
        assert_eq!(to_json(&document, style), Err(Error::TooDeep));
    }
}

#[test]
fn malformed_bson_is_an_error_that_says_how() {
    let cases: [(&[u8], &str); 9] = [
        (b"\x42v\0", "type is unknown"),
        (b"\0", "type is unknown"),
        (b"\x0akey", "zero byte is missing"),
        (b"\x12v\0\x01\x02", "past the end"),
        (b"\x02v\0\xff\xff\xff\x7fa\0", "past the end"),
        (b"\x02v\0\0\0\0\0", "zero byte is missing"),
        (b"\x05v\0\xff\xff\xff\xff\0", "length is impossible"),
        (b"\x03v\0\x03\0\0\0", "length is impossible"),
        (b"\x03v\0\x05\0\0\0\x01", "zero byte is missing"),
    ];
    for (fields, how) in cases {
        let error = to_json(&framed(fields), JsonStyle::Node).unwrap_err().to_string();
        assert!(error.contains(how), "{fields:?}: {error}");
    }
}

#[test]
fn the_largest_document_is_written_whole_though_it_grows_sixfold() {
    let length = (16 << 20) - 13;
    let json = to_json(&rawdoc! { "v": "\x01".repeat(length) }, JsonStyle::Node).unwrap();
    assert_eq!(json.len(), 6 * length + 8);
    assert!(json.starts_with(br#"{"v":"\u0001"#) && json.ends_with(br#"\u0001"}"#));
}

#[test]
fn a_damaged_document_gives_valid_json_or_an_error() {
    let mut mutator = Mutator::new(5);
    let (mut written, mut refused) = (0, 0);
    for row in rows(NODE_ROWS).iter().chain(&rows(COMMIT_ROWS)) {
        for document in (0..300).map(|_| mutator.raw_document(row.document.as_bytes())) {
            for style in STYLES {
                let Ok(json) = to_json(&document, style) else {
                    refused += 1;
                    continue;
                };
                let parsed = serde_json::from_slice::<serde_json::Value>(&json);
                assert!(parsed.is_ok(), "{}: {parsed:?}", hex::encode(document.as_bytes()));
                written += 1;
            }
        }
    }
    assert!(written > 1000 && refused > 1000, "{written} written, {refused} refused");
}
