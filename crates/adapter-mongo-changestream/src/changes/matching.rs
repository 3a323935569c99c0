//! Has MongoDB evaluate a match on events that have already been read.
//!
//! A change stream can only keep or drop an event. To pass an update and also say whether its
//! document still matches, the document is sent back as a literal.

use bson::{Document, RawArrayBuf, RawDocumentBuf, cstr, doc, rawdoc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink};

/// A command has at most 16 MiB, and the match needs some of that.
const MAX_BYTES: usize = 15 << 20;

#[derive(Debug)]
pub(super) struct Matcher {
    cursor: Cursor,
}

impl Matcher {
    pub(super) fn new(link: &MongoLink, database: &str) -> Self {
        Self { cursor: Cursor::new(link, database, "evaluate the feed's filter".to_owned()) }
    }

    /// Whether each event matches, or `None` for one that is too large to send.
    pub(super) async fn evaluate(
        &mut self,
        condition: Document,
        events: Vec<RawDocumentBuf>,
    ) -> Result<Vec<Option<bool>>, LinkError> {
        let fits = |event: &RawDocumentBuf| event.as_bytes().len() <= MAX_BYTES;
        let mut results = Vec::from_iter(events.iter().map(|event| fits(event).then_some(false)));
        let mut events = (0i64..).zip(events).filter(|(_, event)| fits(event)).peekable();
        while events.peek().is_some() {
            let mut group = RawArrayBuf::new();
            while let Some((index, mut event)) = events.next_if(|(_, event)| {
                group.is_empty() || group.as_bytes().len() + event.as_bytes().len() <= MAX_BYTES
            }) {
                event.append(cstr!("index"), index);
                group.push(event);
            }
            for index in self.run(group, &doc! { "$match": &condition }).await? {
                results.get_mut(index).into_iter().for_each(|result| *result = Some(true));
            }
        }
        Ok(results)
    }

    /// Fails with MongoDB's reason if it refuses the stage, which the setting `key` has made.
    pub(super) async fn validate(&mut self, key: &str, stage: &Document) -> Result<(), Fault> {
        let Err(first) = self.run(RawArrayBuf::new(), stage).await else { return Ok(()) };
        // A refusal has no code of its own. It recurs, while a valid stage succeeds.
        let valid = self.run(RawArrayBuf::new(), &doc! { "$match": {} }).await;
        valid.map_err(LinkError::into_read_fault)?;
        match self.run(RawArrayBuf::new(), stage).await {
            Err(again) if again.code().is_some() && again.code() == first.code() => {
                let cause = format!("MongoDB refuses the feed's {key}: {}", again.cause());
                Err(Fault::new(FaultClass::Fatal, cause)
                    .with_fix(format!("correct {key}"))
                    .with_summary("MongoDB refuses its filter or its list of fields"))
            }
            again => Ok(again.map(drop)?),
        }
    }

    /// The `index` of each event that comes out of the stage.
    async fn run(
        &mut self,
        events: RawArrayBuf,
        stage: &Document,
    ) -> Result<Vec<usize>, LinkError> {
        let stage = RawDocumentBuf::try_from(stage);
        let stage = stage.map_err(|why| LinkError::new("encode the filter", &why.into()))?;
        let pipeline = [
            rawdoc! { "$documents": { "$literal": events } },
            stage,
            rawdoc! { "$project": { "_id": 0, "index": 1 } },
        ];
        let pipeline = RawArrayBuf::from_iter(pipeline);
        let command =
            rawdoc! { "aggregate": 1, "pipeline": pipeline, "cursor": { "batchSize": i32::MAX } };
        let found = self.cursor.read_all(command).await?;
        let indexes = found.iter().filter_map(|event| event.get_i64("index").ok());
        Ok(indexes.filter_map(|index| index.try_into().ok()).collect())
    }
}
