//! The correlation id that a dispatcher's message is sent with.

use dispatcher_core::{CorrelationId, Message};
use uuid::{Uuid, fmt::Hyphenated};

/// The content type of a message that has no envelope.
const PLAIN_JSON: &str = "application/json";

/// Makes random UUIDs without a system call for each.
#[derive(Debug)]
pub struct CorrelationIds {
    /// The generator has only 64 bits of state. These bits keep publishers apart.
    mask: u128,
    generator: fastrand::Rng,
    text: [u8; Hyphenated::LENGTH],
}

impl CorrelationIds {
    /// The message's own id, a new one, or none, as its [`CorrelationId`] says.
    pub fn of<'a>(&'a mut self, message: &'a Message) -> Option<&'a str> {
        match &message.correlation_id {
            CorrelationId::Text(id) => Some(id),
            // An envelope's readers would take a random id for that of a conversation.
            CorrelationId::Automatic if message.content_type == PLAIN_JSON => {
                let bytes = (self.mask ^ self.generator.u128(..)).to_be_bytes();
                let id = uuid::Builder::from_random_bytes(bytes).into_uuid();
                Some(id.hyphenated().encode_lower(&mut self.text))
            }
            _ => None,
        }
    }
}

impl Default for CorrelationIds {
    fn default() -> Self {
        Self { mask: Uuid::new_v4().as_u128(), generator: fastrand::Rng::new(), text: [0; _] }
    }
}
