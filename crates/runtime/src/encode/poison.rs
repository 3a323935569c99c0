//! The reasons why a record can never be published.

use dispatcher_core::{CorrelationId, Fault, Message};

/// AMQP gives ids, keys, types and names one byte for their length.
pub(super) const MAX_NAME_BYTES: usize = 255;

/// Passes a message whose names all fit.
pub(super) fn check_names(message: Message) -> Result<Message, Fault> {
    const RETYPE: &str = "use shorter event types, or a shorter message_type template";
    let correlation_id = match &message.correlation_id {
        CorrelationId::Text(id) => Some(&**id),
        _ => None,
    };
    let names = [
        ("message id", Some(&*message.id), "write shorter ids"),
        ("message type", message.message_type.as_deref(), RETYPE),
        ("exchange name", message.exchange.as_deref(), RETYPE),
        ("routing key", Some(&*message.routing_key), "use a routing_key with shorter fields"),
        ("correlation id", correlation_id, "write shorter ids"),
        ("content type", Some(&*message.content_type), "write a shorter content type"),
    ];
    for (what, name, fix) in names {
        if let Some(length) = name.map(str::len).filter(|&length| length > MAX_NAME_BYTES) {
            let cause =
                format!("the {what} is {length} bytes long, and the limit is {MAX_NAME_BYTES}");
            return Err(Fault::poison(cause).with_fix(fix));
        }
    }
    Ok(message)
}
