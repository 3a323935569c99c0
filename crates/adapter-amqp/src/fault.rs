//! Classifies the link's errors for the dispatcher.

use dispatcher_amqp_link::{Error, ErrorKind};
use dispatcher_core::{Fault, FaultClass};

/// Passwords, permissions, certificates and exchanges can all be mended while the feed waits.
pub(crate) fn transient(error: Error) -> Fault {
    let missing = error.kind() == ErrorKind::Refused(404);
    let fault = classed(FaultClass::Transient, &error);
    if missing { fault.with_fix("create the exchange, or let the feed declare it") } else { fault }
}

/// For an error met on behalf of one message, the only kind that can be that message's fault.
pub(crate) fn of_message(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Unpublishable => classed(FaultClass::Poison, &error),
        _ => transient(error),
    }
}

pub(crate) fn fatal(error: Error) -> Fault {
    classed(FaultClass::Fatal, &error)
}

fn classed(class: FaultClass, error: &Error) -> Fault {
    let fault = Fault::new(class, error.message());
    match error.fix() {
        Some(fix) => fault.with_fix(fix),
        None => fault,
    }
}
