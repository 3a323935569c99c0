//! The errors that a read gets every time that it is tried.

use dispatcher_core::{Fault, FaultClass};

use crate::LinkError;
use crate::codes::ATLAS_ERROR;

/// A bad value, a parse failure, a type mismatch, no such command, not supported, no majority read
/// concern, not implemented, an unknown stage and an unknown field.
const UNSUPPORTED: [i32; 9] = [2, 9, 14, 59, 115, 148, 238, 40324, 40415];
const INVALID_OPTIONS: i32 = 72;
const NOT_ON_A_VIEW: [i32; 2] = [166, 167];
const NO_QUERY_PLAN: i32 = 291;
const SORT_TOO_LARGE: i32 = 292;
/// A wrong API version, and a command outside the stable API.
const STABLE_API: [i32; 2] = [322, 323];

impl LinkError {
    /// The fault of a source's or a scan's query. Unlike `Fault::from`, it is fatal if the server
    /// objects to the query itself, which is the same at each attempt.
    pub fn into_read_fault(self) -> Fault {
        let unsupported = "use MongoDB 6.0 or later, with no proxy that limits its commands";
        let fix = match self.code() {
            Some(code) if UNSUPPORTED.contains(&code) => unsupported,
            // After a failover, the new primary's clock can be behind the time of a read.
            Some(INVALID_OPTIONS) if !self.cause().to_lowercase().contains("clustertime") => {
                unsupported
            }
            Some(code) if NOT_ON_A_VIEW.contains(&code) => {
                "name an ordinary collection, and not a view or a time series collection"
            }
            Some(NO_QUERY_PLAN) => {
                "run db.adminCommand({ setParameter: 1, notablescan: false }) in mongosh"
            }
            Some(SORT_TOO_LARGE) => {
                "run db.adminCommand({ setParameter: 1, allowDiskUseByDefault: true }) in mongosh"
            }
            Some(code) if STABLE_API.contains(&code) => {
                "do not set the Stable API option (server_api) on the MongoDB client"
            }
            // This fails the handshake, whose code the driver keeps only as text.
            _ if self.cause().contains("The apiVersion parameter is required") => {
                "turn off the server's requireApiVersion"
            }
            Some(ATLAS_ERROR) if self.cause().contains("is not allowed or the syntax") => {
                "use a dedicated Atlas cluster, since Free and Flex clusters limit their commands"
            }
            _ => return self.into(),
        };
        Fault::from(self).with_class(FaultClass::Fatal).with_fix(fix)
    }
}
