//! The fields that the Node tool reads and writes.

use bson::{Bson, Document, doc};
use dispatcher_core::{
    ClusterTime, Point, Position, Progress, ResumeState, token_floor, token_time,
};
use dispatcher_mongo_link::whole_number;
use uuid::Uuid;

/// Only the Node tool's later versions write these. Each save of ours removes them.
pub(crate) const LATER_FIELDS: [&str; 3] = ["version", "primary", "recovery"];

/// The values of `changeStreamToken` and `lastCommitToken` that stand for `state`.
pub(crate) fn mirror(state: &ResumeState) -> (Bson, Bson) {
    let position = match &state.progress {
        Progress::Live(Position { point: Point::Entry { .. }, time, .. }) => {
            Some(doc! { "ts": bson::Timestamp::from(*time) })
        }
        Progress::Live(position) => position.resume_token(),
        _ => None,
    };
    let last_token = match &state.progress {
        Progress::Replay(_) => Some(state.progress.time().map_or(Uuid::nil(), token_floor)),
        _ if position.is_some() => state.last_token,
        // With neither field the Node tool would start from its own present, and skip commits.
        progress => state.last_token.or(progress.time().map(token_floor)),
    };
    (position.into(), last_token.map(|token| token.to_string()).into())
}

/// Joins our last state with whatever the Node tool has written since. An error says
/// why the document is unreadable.
pub(crate) fn adopt(
    document: &Document,
    own_state: Option<ResumeState>,
) -> Result<Option<ResumeState>, String> {
    if own_state.as_ref().is_some_and(|own_state| !has_moved(document, own_state)) {
        return Ok(own_state);
    }
    let Some(mut node_state) = read(document)? else { return Ok(own_state) };
    let Some(mut own_state) = own_state else { return Ok(Some(node_state)) };
    match (&mut own_state.progress, &node_state.progress) {
        (Progress::Live(_), _) => {
            node_state.version = own_state.version;
            return Ok(Some(node_state));
        }
        // The Node tool's catch-up misses late tokens, so our replay is still needed. Its scan
        // begins again, since it has not seen what was inserted between the two boundaries.
        (Progress::Replay(replay), Progress::Live(position)) => {
            let history = std::mem::take(&mut replay.boundary.history);
            (replay.boundary, replay.scan) = (position.clone(), None);
            replay.boundary.history = history;
        }
        _ => {}
    }
    Ok(Some(own_state))
}

fn has_moved(document: &Document, own_state: &ResumeState) -> bool {
    let (position, last_token) = mirror(own_state);
    let is = |name, value: &Bson| document.get(name).unwrap_or(&Bson::Null) == value;
    !is("changeStreamToken", &position)
        || !is("lastCommitToken", &last_token)
        || field(document, "primary").is_some()
        || field(document, "recovery").is_some()
}

fn read(document: &Document) -> Result<Option<ResumeState>, String> {
    if field(document, "version").is_some_and(|version| whole_number(version) != Some(1)) {
        return Err("its version is not 1".into());
    }
    let last_token = match field(document, "lastCommitToken") {
        Some(value) => Some(token(value).ok_or("lastCommitToken is not a UUID")?),
        None => None,
    };
    let updated = document.get_datetime("updatedAt").ok().copied();
    let fallback = updated.or(last_token.map(token_time)).map(ClusterTime::of_datetime);
    let position = match (field(document, "primary"), field(document, "changeStreamToken")) {
        (Some(value), _) => Some(primary(value, fallback).ok_or("primary has an unknown form")?),
        (None, Some(value)) => {
            Some(position(value, fallback).ok_or("changeStreamToken has an unknown form")?)
        }
        (None, None) => None,
    };
    let progress = match (field(document, "recovery"), position, fallback) {
        (Some(recovery), position, _) => {
            let lower = recovery.as_document().and_then(|recovery| field(recovery, "lower"));
            let known = position.map(|position| position.time).or(fallback);
            let time = match lower {
                Some(lower) => {
                    let lower = time_of(lower).ok_or("recovery.lower has an unknown form")?;
                    known.map_or(lower, |known| known.min(lower))
                }
                None => known.ok_or("recovery has no time to start from")?,
            };
            Progress::Lost { time }
        }
        (None, Some(position), _) => Progress::Live(position),
        (None, None, Some(time)) if is_checkpoint(document) => Progress::Lost { time },
        _ if is_checkpoint(document) || document.len() == 1 => return Ok(None),
        _ if document.contains_key("dispatcherd") => return Ok(None),
        _ => return Err("it has none of a checkpoint's fields".into()),
    };
    let mut state = ResumeState::new(progress);
    state.last_token = last_token;
    Ok(Some(state))
}

fn is_checkpoint(document: &Document) -> bool {
    ["changeStreamToken", "lastCommitToken", "primary"].iter().any(|f| document.contains_key(f))
}

fn primary(value: &Bson, fallback: Option<ClusterTime>) -> Option<Position> {
    let primary = value.as_document()?;
    let time = || primary.get_timestamp("ts").ok().map(ClusterTime::from);
    match primary.get_str("kind").ok()? {
        "changeStream" => position(primary.get("token")?, fallback),
        "oplog" => Some(Position::new(time()?, Point::Entry { term: None })),
        "boundary" => Some(Position::new(time()?, Point::Before)),
        _ => None,
    }
}

fn position(value: &Bson, fallback: Option<ClusterTime>) -> Option<Position> {
    let value = value.as_document()?;
    if let Ok(ts) = value.get_timestamp("ts") {
        return Some(Position::new(ts.into(), Point::Entry { term: None }));
    }
    let data = value.get_str("_data").ok()?;
    let mut position = Position::new(
        ClusterTime::of_resume_token(data).or(fallback)?,
        Point::Token { data: data.into() },
    );
    position.type_bits = value.get_binary_generic("_typeBits").ok().map(|bits| bits[..].into());
    Some(position)
}

fn time_of(value: &Bson) -> Option<ClusterTime> {
    match value {
        Bson::Timestamp(ts) => Some((*ts).into()),
        Bson::DateTime(time) => Some(ClusterTime::of_datetime(*time)),
        _ => token(value).map(token_time).map(ClusterTime::of_datetime),
    }
}

fn token(value: &Bson) -> Option<Uuid> {
    match value {
        Bson::String(text) => text.parse().ok(),
        Bson::Binary(binary) => Uuid::from_slice(&binary.bytes).ok(),
        _ => None,
    }
}

fn field<'a>(document: &'a Document, name: &str) -> Option<&'a Bson> {
    document.get(name).filter(|value| !matches!(value, Bson::Null | Bson::Undefined))
}
