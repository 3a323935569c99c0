//! A message's JSON, with the header that carries the values which it cannot hold.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dispatcher_core::json::{JsonStyle, LostValues, lost_values, to_body};
use dispatcher_core::raw::Value;
use dispatcher_core::{Fault, Header, HeaderValue};

const HEADER: &str = "exactValues";
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct BodyWriter {
    pub(super) style: JsonStyle,
    warned_at: Arc<Mutex<Option<Instant>>>,
}

impl BodyWriter {
    /// `root` is the JSON Pointer at which an envelope will put the JSON, and `id` names its record.
    pub(super) fn write(
        &self,
        value: Value<'_>,
        root: &str,
        id: &str,
    ) -> Result<(Vec<u8>, Option<Header>), Fault> {
        let (json, is_lossy) = to_body(value, self.style)?;
        let text = is_lossy.then(|| match lost_values(value, self.style, root) {
            LostValues::All(text) => text,
            LostValues::Summary(text) => {
                self.warn(id);
                text
            }
        });
        Ok((json, text.map(|text| (HEADER.into(), HeaderValue::Text(text)))))
    }

    fn warn(&self, id: &str) {
        let mut warned_at = self.warned_at.lock().unwrap_or_else(PoisonError::into_inner);
        if warned_at.is_some_and(|at| at.elapsed() < WARNING_INTERVAL) {
            return;
        }
        *warned_at = Some(Instant::now());
        tracing::warn!(
            id = dispatcher_core::id::abbreviate(id),
            fix = match self.style {
                JsonStyle::Node | JsonStyle::Plain =>
                    "set json = \"extended\", which keeps every BSON type in the body",
                _ => "correct the program that stores text which is not UTF-8",
            },
            "a message's body cannot hold some values, and they are too many for the header {HEADER}, which names only the first"
        );
    }
}
