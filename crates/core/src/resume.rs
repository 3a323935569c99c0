//! What a feed saves so that it can go on after a restart.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::DateTime;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::sequence::SavedProducer;
use crate::{ClusterTime, DocumentId, Fault, Position, Snapshots, Stamp, Start};

/// A feed's checkpoint.
///
/// Its serde form carries a format number and opens in every later release, so a custom
/// [`Store`](crate::Store) can keep it as JSON or BSON without looking inside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ResumeState {
    format: Format,
    /// Orders this state among all saves of the feed.
    pub version: Version,
    /// Everything before this is confirmed or quarantined.
    pub progress: Progress,
    /// The token of the last settled commit.
    #[serde(default, with = "token_text")]
    pub last_token: Option<Uuid>,
    #[serde(default)]
    pub(crate) extensions: Extensions,
}

impl ResumeState {
    /// A state of the lowest version.
    pub fn new(progress: Progress) -> Self {
        let version = Version::default();
        Self {
            format: Format,
            version,
            progress,
            last_token: None,
            extensions: Extensions::default(),
        }
    }
}

/// Orders saves, so that a late or deposed writer changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// Rises with each change of owner and each reset.
    pub epoch: i64,
    /// Rises with each attempt to save within an epoch.
    pub revision: i64,
}

/// How far a feed has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "camelCase")]
#[non_exhaustive]
pub enum Progress {
    /// It follows the live history.
    Live(Position),
    /// It scans stored commits, and then goes live.
    Replay(Replay),
    /// Only a time is known, so a replay will start from before it.
    Lost {
        /// When the feed was last known to be up to date.
        time: ClusterTime,
    },
}

impl Progress {
    /// Where a feed begins, given the source's present position. [`Start::Auto`] skips nothing.
    pub fn starting(start: Start, mut now: Position) -> Self {
        if matches!(start, Start::Now | Start::Time(_)) {
            now.history.skipped_through = now.history.last_commit().cloned();
        }
        match start {
            Start::Now => Self::Live(now),
            Start::Auto | Start::Beginning => Self::Replay(Replay::new(now, None)),
            Start::Time(time) => Self::Replay(Replay::new(now, Some(time))),
        }
    }

    /// The place in the live history from which the feed goes on, now or after its replay.
    pub fn position(&self) -> Option<&Position> {
        match self {
            Self::Live(position) => Some(position),
            Self::Replay(replay) => Some(&replay.boundary),
            Self::Lost { .. } => None,
        }
    }

    /// The snapshots that are under way or due there, if the feed has ever had one.
    pub fn snapshots(&self) -> Option<&Snapshots> {
        self.position()?.history.snapshots.as_deref()
    }

    /// The time up to which the feed is known to have delivered, if any.
    pub fn time(&self) -> Option<DateTime> {
        match self {
            Self::Live(position) if position.time == ClusterTime::default() => None,
            Self::Live(position) => Some(position.time.to_datetime()),
            Self::Lost { time } => Some(time.to_datetime()),
            Self::Replay(replay) => replay.scan.as_ref().and_then(Scan::reached).or(replay.since),
        }
    }
}

/// A scan of the stored commits, for those that the change stream or the oplog cannot give.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replay {
    /// Where the live history takes over. The scan sees every commit before it.
    pub boundary: Position,
    /// The earliest commit time that the scan covers; `None` is the beginning.
    #[serde(default, with = "millis")]
    pub since: Option<DateTime>,
    /// A delivered commit. Whatever is stored after it must be sent too, even if it is dated before
    /// `since`.
    #[serde(default)]
    pub after: Option<DocumentId>,
    /// How far the scan has come; `None` before its first step.
    #[serde(default)]
    pub scan: Option<Scan>,
}

impl Replay {
    /// A replay that has not begun.
    pub fn new(boundary: Position, since: Option<DateTime>) -> Self {
        Self { boundary, since, after: None, scan: None }
    }
}

/// A source's own record of how far its scan has come. Only that source reads the state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scan {
    #[serde(default, with = "millis", skip_serializing_if = "Option::is_none")]
    reached: Option<DateTime>,
    /// A JSON object. A source makes one for each commit, and text is much cheaper than a map.
    #[serde(flatten, with = "members")]
    state: Arc<str>,
}

impl Scan {
    /// `state` is a struct or a map, which is stored with the checkpoint. The field name `reached`
    /// is reserved. Give a time if the scan has sent all that is dated before it, so that lag can
    /// be reported.
    pub fn new(state: &impl Serialize, reached: Option<DateTime>) -> Result<Self, Fault> {
        let text = serde_json::to_string(state).ok().filter(|text| text.starts_with('{'));
        let text = text.ok_or_else(|| Fault::fatal("a scan's state is not a JSON object"))?;
        Ok(Self { reached, state: text.into() })
    }

    /// What the source needs to continue.
    pub fn state<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        serde_json::from_str(&self.state).map_err(|error| {
            Fault::fatal(format!("the checkpoint's scan is unreadable: {error}")).with_fix(
                "restore the checkpoint, or run `dispatcherd checkpoint reset --to <time>`",
            )
        })
    }

    /// The time up to which the scan has sent everything, if the source gave one.
    pub fn reached(&self) -> Option<DateTime> {
        self.reached
    }
}

/// Writes format 2, and reads format 1 as well: it only lacks fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "i32", try_from = "i32")]
struct Format;

impl From<Format> for i32 {
    fn from(_: Format) -> Self {
        2
    }
}

impl TryFrom<i32> for Format {
    type Error = String;

    fn try_from(number: i32) -> Result<Self, String> {
        if (1..=i32::from(Self)).contains(&number) {
            Ok(Self)
        } else {
            Err(format!("it has format {number}, and this release reads formats 1 and 2"))
        }
    }
}

/// Named state that only some feeds have. A reader refuses a name that it does not know, where it
/// would drop an unknown field, so a new name needs no new format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", try_from = "StoredExtensions")]
pub(crate) struct Extensions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) partial_record: Option<PartialRecord>,
    /// For a deduplicating log, the stamp of the last message before the position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stamp: Option<Stamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) producer: Option<Box<SavedProducer>>,
}

/// A record after the position, of whose messages only the first have settled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PartialRecord {
    /// How many need not be sent again.
    pub(crate) settled: usize,
    /// Identifies the record and its messages.
    pub(crate) digest: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredExtensions {
    partial_record: Option<PartialRecord>,
    stamp: Option<Stamp>,
    producer: Option<Box<SavedProducer>>,
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

impl TryFrom<StoredExtensions> for Extensions {
    type Error = String;

    fn try_from(stored: StoredExtensions) -> Result<Self, String> {
        let StoredExtensions { partial_record, stamp, producer, unknown } = stored;
        match unknown.keys().next() {
            None => Ok(Self { partial_record, stamp, producer }),
            Some(name) => {
                Err(format!("it has the extension {name:?}, which needs a later release"))
            }
        }
    }
}

/// Text in every serde format, where `Uuid` itself would choose bytes in some.
mod token_text {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
    use uuid::Uuid;

    pub(super) fn serialize<S: Serializer>(token: &Option<Uuid>, to: S) -> Result<S::Ok, S::Error> {
        token.map(|token| token.to_string()).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Uuid>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        text.map(|text| text.parse().map_err(D::Error::custom)).transpose()
    }
}

/// The members of a JSON object that is kept as text.
mod members {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error};
    use serde_json::{Map, Value};

    pub(super) fn serialize<S: Serializer>(text: &str, to: S) -> Result<S::Ok, S::Error> {
        let mut members: Map<_, _> = serde_json::from_str(text).map_err(S::Error::custom)?;
        members.shift_remove("reached");
        members.serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<str>, D::Error> {
        Ok(Value::Object(Map::deserialize(from)?).to_string().into())
    }
}

mod millis {
    use bson::DateTime;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(
        time: &Option<DateTime>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        time.map(DateTime::timestamp_millis).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<DateTime>, D::Error> {
        Ok(Option::<i64>::deserialize(from)?.map(DateTime::from_millis))
    }
}
