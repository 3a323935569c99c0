//! [`Receipts::once`] around a bus handler.

use std::sync::Arc;

use dispatcher_bus::{Failure, Message, Middleware, Next};
use mongodb::error::{Error as DriverError, TRANSIENT_TRANSACTION_ERROR};

use crate::limits::check_consumer;
use crate::transaction::Loan;
use crate::{EffectError, Error, ErrorKind, Receipts, Transaction};

/// Bus middleware that runs the handler in a transaction with its message's receipt.
///
/// A duplicate is acked without the handler. A message with no id fails for good. A write conflict
/// runs the handler again without using up one of the bus's attempts. Ids must be unique across
/// all of the queue's senders.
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
#[derive(Clone, Debug)]
pub struct Once {
    receipts: Receipts,
    consumer: Arc<str>,
}

impl Receipts {
    /// Middleware that applies each message once for `consumer`.
    pub fn middleware(&self, consumer: &str) -> Result<Once, Error> {
        check_consumer(consumer)?;
        Ok(Once { receipts: self.clone(), consumer: consumer.into() })
    }
}

impl Transaction {
    /// The transaction that [`Once`] opened for a handler's message. Only one can be held at a
    /// time, and it must be dropped before the handler returns.
    pub fn of(message: &Message) -> Result<Self, Failure> {
        let loan = message.get::<Loan>().ok_or_else(|| {
            Failure::permanent("the message has no transaction; add Receipts::middleware")
        })?;
        loan.take().ok_or_else(|| {
            Failure::permanent("the message's transaction has ended, or is already being held")
        })
    }
}

impl Middleware for Once {
    async fn handle(&self, message: Message, next: Next) -> Result<(), Failure> {
        let (message, next) = (&message, &next);
        let run = async move |transaction| {
            let mut message = message.clone();
            message.insert(Loan::of(transaction));
            next.run(message).await.map_err(carry)
        };
        let id = message.id().unwrap_or_default();
        let Err(mut error) = self.receipts.once(&self.consumer, id, run).await else {
            return Ok(());
        };
        match error.source.take().map(|source| source.downcast::<Carried>()) {
            Some(Ok(carried)) => Err(carried.0),
            Some(Err(misuse)) => Err(Failure::permanent(misuse)),
            // The consumer's name has been checked, so the name that is too long is the message's id.
            None if matches!(
                error.kind(),
                ErrorKind::MissingMessageId | ErrorKind::NameTooLong
            ) =>
            {
                Err(Failure::permanent(error))
            }
            // The message is not at fault, and goes through once the server or a setting is mended.
            None => Err(Failure::retryable(error)),
        }
    }
}

/// A handler's failure on its way through the transaction, to be passed on unchanged.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Carried(Failure);

fn carry(failure: Failure) -> EffectError {
    match failure.downcast_ref::<DriverError>() {
        Some(error) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => error.clone().into(),
        _ => Carried(failure).into(),
    }
}
