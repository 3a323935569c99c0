//! CloudEvents 1.0 in the structured JSON format.

use std::borrow::Cow;

use bson::DateTime;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::members::{close_with, member, time_member};
use crate::json::output::Output;

/// The content type that marks the structured mode.
pub const CONTENT_TYPE: &str = "application/cloudevents+json";

/// An event's attributes. The first three are required, and must not be empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head<'a> {
    /// Unique within `source`.
    pub id: &'a str,
    /// A URI reference; see [`source`].
    pub source: &'a str,
    /// The `type` attribute.
    pub event_type: &'a str,
    /// Left out when empty.
    pub subject: &'a str,
    /// Left out when its year is not from 1 to 9999.
    pub time: Option<DateTime>,
}

impl Head<'_> {
    /// The whole body. `data` must be JSON.
    pub fn wrap(&self, data: &[u8]) -> Vec<u8> {
        self.wrap_as("application/json", data)
    }

    /// The whole body, for data of another media type that is written as JSON, such as a string.
    pub fn wrap_as(&self, content_type: &str, data: &[u8]) -> Vec<u8> {
        close_with(self.open(content_type, data.len()), "data", data)
    }

    /// The whole body, with `data` in the member `data_base64`.
    pub fn wrap_bytes(&self, content_type: &str, data: &[u8]) -> Vec<u8> {
        let mut out = self.open(content_type, data.len() / 3 * 4);
        member(&mut out, "data_base64").base64(data);
        out.push(b'}');
        out
    }

    fn open(&self, content_type: &str, data_bytes: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(data_bytes + 256);
        out.raw(r#"{"specversion":"1.0""#);
        member(&mut out, "id").string(&*attribute(self.id));
        member(&mut out, "source").string(self.source);
        member(&mut out, "type").string(&*attribute(self.event_type));
        if !self.subject.is_empty() {
            member(&mut out, "subject").string(&*attribute(self.subject));
        }
        time_member(&mut out, "time", self.time);
        member(&mut out, "datacontenttype").string(&*attribute(content_type));
        out
    }
}

/// The URI reference `/first/second/…`, with each segment percent-encoded.
pub fn source(segments: &[&str]) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    segments.iter().map(|segment| format!("/{}", utf8_percent_encode(segment, RESERVED))).collect()
}

/// The specification bans control characters and noncharacters. Percent-encoding them, rather than
/// dropping them, keeps different ids different.
fn attribute(text: &str) -> Cow<'_, str> {
    let banned = |c: char| {
        c.is_control() || ('\u{fdd0}'..='\u{fdef}').contains(&c) || c as u32 & 0xfffe == 0xfffe
    };
    if !text.contains(banned) {
        return text.into();
    }
    let encode = |c: char| match c.to_string() {
        text if banned(c) => utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string(),
        text => text,
    };
    text.chars().map(encode).collect()
}
