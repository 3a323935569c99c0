//! Between JSON and the bytes on the wire.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::BoxError;

/// Turns a message's JSON into its body, and back. The default is [`Json`].
///
/// Envelopes, middleware and handlers always work on JSON, so a serializer can compress, encrypt
/// or transcode without knowing any of their types.
pub trait Serializer: Send + Sync + 'static {
    /// What replaces the final `json` of the envelope's content type, such as `msgpack`.
    fn suffix(&self) -> &str {
        "json"
    }

    /// The body for this JSON.
    fn serialize(&self, json: String) -> Result<Vec<u8>, BoxError>;

    /// The JSON of this body. After an error the message goes to the failure queue.
    fn deserialize<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, BoxError>;
}

/// JSON in UTF-8.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl Serializer for Json {
    fn serialize(&self, json: String) -> Result<Vec<u8>, BoxError> {
        Ok(json.into_bytes())
    }

    fn deserialize<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, BoxError> {
        // .NET writers can put a byte order mark first.
        let json = std::str::from_utf8(body)?.trim_start_matches('\u{feff}');
        serde_json::from_str::<IgnoredAny>(json).map_err(|cause| format!("not JSON: {cause}"))?;
        Ok(json.into())
    }
}

/// Lets every body through undecoded. The handler's data is `()`, and it reads
/// [`Message::body`](crate::Message::body). It writes as [`Json`] does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl Serializer for Raw {
    fn serialize(&self, json: String) -> Result<Vec<u8>, BoxError> {
        Json.serialize(json)
    }

    fn deserialize<'a>(&self, _: &'a [u8]) -> Result<Cow<'a, str>, BoxError> {
        Ok("null".into())
    }
}
