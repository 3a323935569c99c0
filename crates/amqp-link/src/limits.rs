//! What the protocol cannot carry. amqprs panics on a long name, and the broker ends the
//! connection over a long header frame.

use amqprs::{BasicProperties, FieldName, FieldTable, FieldValue};

use crate::{Error, ErrorKind};

/// Passes `text` on if it fits an AMQP short string.
pub fn short<'a>(what: &str, text: &'a str) -> Result<&'a str, Error> {
    if text.len() <= 255 { Ok(text) } else { Err(too_long(what, text)) }
}

/// Sets or replaces a header. In amqprs, inserting a name twice corrupts the table's length.
pub fn set_header(table: &mut FieldTable, name: &str, value: FieldValue) -> Result<(), Error> {
    let name = FieldName::try_from(name).map_err(|_| too_long("header name", name))?;
    // Repairing a rare repeat is cheaper than looking for one each time.
    if table.insert(name, value).is_some() {
        for (name, value) in std::mem::take(table).as_ref() {
            table.insert(name.clone(), value.clone());
        }
    }
    Ok(())
}

/// The size on the wire of the frame that carries these properties.
pub fn header_frame_size(properties: &BasicProperties) -> usize {
    // Frame header and end; class, weight and body size; property flags.
    const FIXED: usize = 8 + 12 + 2;
    let texts = [
        properties.content_type(),
        properties.content_encoding(),
        properties.correlation_id(),
        properties.reply_to(),
        properties.expiration(),
        properties.message_id(),
        properties.message_type(),
        properties.user_id(),
        properties.app_id(),
        properties.cluster_id(),
    ];
    FIXED
        + texts.into_iter().flatten().map(|text| 1 + text.len()).sum::<usize>()
        + properties.headers().map_or(0, table_size)
        + properties.delivery_mode().map_or(0, |_| 1)
        + properties.priority().map_or(0, |_| 1)
        + properties.timestamp().map_or(0, |_| 8)
}

pub(crate) fn check_header_frame(properties: &BasicProperties, limit: usize) -> Result<(), Error> {
    let size = header_frame_size(properties);
    if size <= limit {
        return Ok(());
    }
    let message =
        format!("the headers take {size} bytes, and the broker's frame_max allows {limit}");
    Err(Error::new(ErrorKind::Unpublishable, message)
        .with_fix("send fewer or shorter headers, or raise the broker's frame_max"))
}

fn too_long(what: &str, text: &str) -> Error {
    let start: String = text.chars().take(40).collect();
    let message =
        format!("the {what} {start:?}… is {} bytes long, and AMQP allows 255", text.len());
    Error::new(ErrorKind::Unpublishable, message)
}

fn table_size(table: &FieldTable) -> usize {
    let fields = table.as_ref().iter();
    4 + fields.map(|(name, value)| 1 + name.as_ref().len() + value_size(value)).sum::<usize>()
}

fn value_size(value: &FieldValue) -> usize {
    1 + match value {
        FieldValue::V => 0,
        FieldValue::t(_) | FieldValue::b(_) | FieldValue::B(_) => 1,
        FieldValue::s(_) | FieldValue::u(_) => 2,
        FieldValue::I(_) | FieldValue::i(_) | FieldValue::f(_) => 4,
        FieldValue::D(_) => 5,
        FieldValue::l(_) | FieldValue::d(_) | FieldValue::T(_) => 8,
        FieldValue::S(text) => 4 + text.as_ref().len(),
        FieldValue::x(bytes) => 4 + Vec::from(bytes.clone()).len(),
        FieldValue::A(items) => 4 + Vec::from(items.clone()).iter().map(value_size).sum::<usize>(),
        FieldValue::F(table) => table_size(table),
    }
}
