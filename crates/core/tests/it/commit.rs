use std::collections::HashSet;

use bson::oid::ObjectId;
use bson::{Bson, Decimal128, RawDocumentBuf, doc};
use dispatcher_core::{Commit, StreamId, StreamKey};

fn stream(id: &Bson) -> (String, StreamKey, Option<Bson>) {
    let stored = RawDocumentBuf::try_from(&doc! { "streamId": id }).unwrap();
    let stream = Commit::read(&stored).stream_id().unwrap();
    (stream.text().into(), stream.key(), stream.to_bson())
}

#[test]
fn equal_numbers_are_one_stream_and_their_text_is_another() {
    let decimal: Decimal128 = "17.00".parse().unwrap();
    let numbers = [17.into(), 17_i64.into(), 17.0.into(), decimal.into()];
    let keys = HashSet::<_>::from_iter(numbers.iter().map(|id| stream(id).1));
    assert_eq!(keys.len(), 1);
    let (text, key, _) = stream(&"17".into());
    assert_eq!(text, stream(&numbers[0]).0);
    assert!(!keys.contains(&key));
}

#[test]
fn a_stream_is_found_again_by_its_text() {
    let ids: [Bson; 5] =
        ["a".into(), 17_i64.into(), 0.5.into(), ObjectId::new().into(), bson::Uuid::new().into()];
    for id in ids {
        let (text, _, value) = stream(&id);
        assert_eq!(value.as_ref(), Some(&id));
        assert!(StreamId::values_of(&text).contains(&id), "{id}");
    }
    assert_eq!(StreamId::values_of("017"), ["017".into()]);
}
