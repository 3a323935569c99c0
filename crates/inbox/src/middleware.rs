//! [`Receipts::once`] around a bus handler.

use std::fmt;
use std::sync::{Arc, OnceLock};

use dispatcher_bus::{Failure, Message, Middleware, Next};
use dispatcher_mongo_link::error_code;
use mongodb::error::{
    Error as DriverError, ErrorKind as DriverErrorKind, TRANSIENT_TRANSACTION_ERROR,
};

use crate::fingerprint::Fingerprint;
use crate::limits::check_consumer;
use crate::receipt::Receipt;
use crate::receipts::Due;
use crate::transaction::TransactionHandle;
use crate::{EffectError, Error, ErrorKind, Receipts, Transaction};

const NOT_CONVERTIBLE: &str = "a value cannot be converted to or from BSON";

/// Bus middleware that runs the handler in a transaction with its message's receipt.
///
/// A repeat is acked without the handler. A different message with an id that has been applied
/// fails for good, and so does one with no id. A replay delivers the messages and events that
/// had no handler before.
/// A write conflict runs the handler again without using up one of the bus's attempts.
///
/// ```no_run
/// use dispatcher_bus::{Message, Subscriber};
/// use dispatcher_inbox::{Receipts, Transaction};
/// use mongodb::bson::{Document, doc};
///
/// # fn example(receipts: Receipts) -> Result<Subscriber, dispatcher_inbox::Error> {
/// let subscriber = Subscriber::new().middleware(receipts.middleware("billing")?).on(
///     "order.paid",
///     async |order: Document, message: Message| {
///         let mut transaction = Transaction::of(&message)?;
///         let invoices = transaction.collection("invoices");
///         invoices.insert_one(doc! { "order": order }).session(transaction.session()).await?;
///         Ok(())
///     },
/// );
/// # Ok(subscriber)
/// # }
/// ```
#[derive(Clone)]
pub struct Once {
    receipts: Receipts,
    consumer: Arc<str>,
    id_of: Arc<IdOf>,
}

type IdOf = dyn Fn(&Message) -> Option<String> + Send + Sync;

impl Once {
    /// Deduplicates on what `id` returns, for senders whose message ids overlap. A repeat must get
    /// the same value. A message whose receipt has another id is applied again.
    ///
    /// ```
    /// # fn example(once: dispatcher_inbox::Once) {
    /// let once = once.id_by(|message| Some(format!("{} {}", message.message_type()?, message.id()?)));
    /// # }
    /// ```
    #[must_use]
    pub fn id_by(self, id: impl Fn(&Message) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { id_of: Arc::new(id), ..self }
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once").field("consumer", &self.consumer).finish_non_exhaustive()
    }
}

impl Receipts {
    /// Middleware that applies each message once for `consumer`.
    pub fn middleware(&self, consumer: &str) -> Result<Once, Error> {
        check_consumer(consumer)?;
        let id_of = Arc::new(|message: &Message| message.id().map(str::to_owned));
        Ok(Once { receipts: self.clone(), consumer: consumer.into(), id_of })
    }
}

/// How a message carries its transaction to the handler.
struct MessageTransaction {
    handle: TransactionHandle,
    /// Set once the transaction has been asked for.
    used: Arc<OnceLock<()>>,
}

impl Transaction {
    /// The transaction that [`Once`] opened for a handler's message. Only one can be held at a
    /// time, and it must be dropped before the handler returns.
    pub fn of(message: &Message) -> Result<Self, Failure> {
        let MessageTransaction { handle, used } = message.get().ok_or_else(|| {
            Failure::permanent("the message has no transaction; add Receipts::middleware")
        })?;
        used.get_or_init(|| ());
        handle.open().map_err(|_| {
            Failure::permanent("the message's transaction has ended, or is already being held")
        })
    }
}

impl Middleware for Once {
    async fn handle(&self, message: Message, next: Next) -> Result<(), Failure> {
        let id = (self.id_of)(&message).unwrap_or_default();
        let mut receipt = Receipt::new(&self.consumer, &id).map_err(Failure::permanent)?;
        let (fingerprint, unhandled) =
            (Fingerprint::of(&message), next.events_without_handler(&message));
        (receipt.fingerprint, receipt.unhandled) = (Some(&fingerprint), &unhandled);

        let run = |transaction, due| run(message.clone(), &next, transaction, due);
        let Err(mut error) = self.receipts.apply(&[receipt], run).await else { return Ok(()) };
        let (reason, effect_error) = (error.to_string(), error.effect_error.take());
        match effect_error.map(|error| error.downcast::<Rollback>().map(|boxed| *boxed)) {
            Some(Ok(Rollback::Failed(failure))) => Err(failure),
            Some(Ok(Rollback::Unhandled)) => Ok(()),
            Some(Err(misuse)) => Err(Failure::permanent(misuse)),
            None if error.kind() == ErrorKind::IdReused => {
                let reason = format!("{reason}; {}", error.fix().unwrap_or_default());
                Err(Failure::permanent(error).with_reason(reason))
            }
            // The message is not at fault, and goes through once the server or a setting is fixed.
            None => Err(Failure::retryable(error).with_reason(reason)),
        }
    }
}

async fn run(
    mut message: Message,
    next: &Next,
    transaction: Transaction,
    due: Due,
) -> Result<(), EffectError> {
    let used = Arc::new(OnceLock::new());
    message.insert(MessageTransaction { handle: transaction.into_handle(), used: used.clone() });
    if !due.events.is_empty() {
        message.only_events(due.events);
    }
    next.run(message.clone()).await.map_err(to_effect_error)?;
    match message.has_reached_handler() || used.get().is_some() {
        true => Ok(()),
        false => Err(Rollback::Unhandled.into()),
    }
}

/// Why a run is not committed.
#[derive(Debug, thiserror::Error)]
enum Rollback {
    /// The handler's failure, to be passed on to the bus.
    #[error("{0}")]
    Failed(Failure),
    /// With no receipt, a replay can deliver it once it has a handler.
    #[error("no handler took the message")]
    Unhandled,
}

fn to_effect_error(failure: Failure) -> EffectError {
    let reason = match failure.downcast_ref::<DriverError>() {
        Some(error) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => {
            return error.clone().into();
        }
        Some(error) => without_values(error),
        None => failure.downcast_ref::<bson::error::Error>().map(|_| NOT_CONVERTIBLE.to_owned()),
    };
    Rollback::Failed(match reason {
        Some(reason) => failure.with_reason(reason),
        None => failure,
    })
    .into()
}

/// Describes an error whose own text can quote a document, as that of a duplicate key does.
fn without_values(error: &DriverError) -> Option<String> {
    let code = match &*error.kind {
        DriverErrorKind::Command(error) => format!("{} ({})", error.code, error.code_name),
        DriverErrorKind::Bson(_) => return Some(NOT_CONVERTIBLE.to_owned()),
        _ => error_code(error)?.to_string(),
    };
    Some(format!("MongoDB refused an operation of the handler with the error code {code}"))
}
