//! CloudEvents 1.0 in the structured JSON format.

use std::{borrow::Cow, time::SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use dispatcher_core::envelope::cloudevents::{CONTENT_TYPE, Head, source};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Contents, Envelope, object};
use crate::{BoxError, Outgoing, Properties};

/// CloudEvents 1.0 in the structured JSON format. The `source` is `/<domain>/<app>`.
///
/// An event's id is unique only within its source, so [`Message::id`](crate::Message::id) is the
/// source, a space and the id.
///
/// A handler's data is `data`, or else the decoded `data_base64` as a `Vec<u8>`, or else null. It
/// reads the other attributes with [`Message::envelope`](crate::Message::envelope).
#[derive(Clone, Copy, Debug, Default)]
pub struct CloudEvents;

#[derive(Deserialize)]
struct CloudEvent<'a> {
    specversion: String,
    id: String,
    source: String,
    r#type: String,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    data_base64: Option<String>,
}

impl Envelope for CloudEvents {
    fn wrap(&self, message: &mut Outgoing) -> Result<(), BoxError> {
        let properties = &message.properties;
        let head = Head {
            id: properties.message_id.as_deref().unwrap_or_default(),
            source: &source(&[message.domain(), message.app()]),
            event_type: properties
                .message_type
                .as_deref()
                .ok_or("CloudEvents needs a type; set it with `message_type`")?,
            subject: "",
            time: Some(properties.timestamp.unwrap_or_else(SystemTime::now).into()),
        };
        message.json = String::from_utf8(head.wrap(message.json.as_bytes()))?;
        message.properties.content_type = Some(CONTENT_TYPE.to_owned());
        Ok(())
    }

    fn open<'a>(
        &self,
        json: &'a str,
        properties: &mut Properties,
    ) -> Result<Contents<'a>, BoxError> {
        let event: CloudEvent<'a> = object("a CloudEvent", json)?;
        if event.specversion != "1.0" {
            return Err("not a CloudEvent of version 1.0".into());
        }
        if [&event.id, &event.source, &event.r#type].iter().any(|text| text.is_empty()) {
            return Err("not a CloudEvent: its id, source or type is empty".into());
        }
        properties.message_id = Some(format!("{} {}", event.source.replace(' ', "%20"), event.id));
        let data: Cow<'a, str> = match (event.data, event.data_base64) {
            (None, Some(binary)) => {
                let bytes = STANDARD.decode(binary).map_err(|_| "`data_base64` is not Base64")?;
                serde_json::to_string(&bytes)?.into()
            }
            (data, _) => data.map_or("null", RawValue::get).into(),
        };
        Ok(Contents::new(data, [event.r#type]))
    }
}
