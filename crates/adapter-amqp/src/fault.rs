//! Classifies the link's errors for the dispatcher.

use dispatcher_amqp_link::{Error, ErrorKind};
use dispatcher_core::{Fault, FaultClass};

/// Passwords, permissions, certificates and exchanges can all be fixed while the feed waits.
pub(crate) fn transient(error: Error) -> Fault {
    let missing = error.kind() == ErrorKind::Refused(404);
    let fault = classed(FaultClass::Transient, error);
    if missing {
        fault.with_fix(
            "create the exchange, or let the feed declare it (declare_exchange = true in \
             dispatcherd)",
        )
    } else {
        fault
    }
}

/// For an error met on behalf of one message, the only kind that can be that message's fault.
pub(crate) fn of_message(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Unpublishable => classed(FaultClass::Poison, error),
        _ => transient(error),
    }
}

/// Only an operator can fix a type that the broker does not have.
pub(crate) fn of_declare(error: Error) -> Fault {
    let signs = ["unknown exchange type", "invalid exchange type"];
    if !signs.iter().any(|sign| error.message().contains(sign)) {
        return transient(error);
    }
    fatal(error).with_fix("use direct, fanout, topic, headers, or the type of an enabled plug-in")
}

pub(crate) fn fatal(error: Error) -> Fault {
    classed(FaultClass::Fatal, error)
}

pub(crate) fn not_connected() -> Fault {
    Fault::transient("there is no connection to the broker")
}

fn classed(class: FaultClass, error: Error) -> Fault {
    let summary = error.summary();
    Fault::from(error).with_class(class).with_summary(summary)
}
