//! How far a scan has come, as a checkpoint stores it.

use dispatcher_core::{Fault, Scan, token_time};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The state in a [`Scan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ScanState {
    /// The highest token at the boundary, where the scan ends; `None` if no commit had one.
    #[serde(default)]
    pub(crate) ceiling: Option<Uuid>,
    /// Where to continue, inclusively.
    pub(crate) cursor: ScanCursor,
}

/// A point in a scan, which takes the commits without a token first. Later points compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "camelCase")]
pub(crate) enum ScanCursor {
    /// Among the commits that are stored after `Replay::after` and dated before the scan's floor.
    Backdated,
    /// Among the commits with neither a token nor a date.
    Undated,
    /// Among the commits without a token, at this `createDateTime`.
    Date { millis: i64 },
    /// Among the commits with a token.
    Token { token: Uuid },
}

impl ScanState {
    pub(crate) fn to_scan(self) -> Result<Scan, Fault> {
        let reached = match self.cursor {
            ScanCursor::Token { token } => Some(token_time(token)),
            _ => None,
        };
        Scan::new(&self, reached)
    }
}
