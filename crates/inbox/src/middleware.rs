//! [`Receipts::once`] around a bus handler.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, slice};

use dispatcher_bus::{BoxError, Failure, Message, Middleware, Next, SavedPosition, StreamPosition};
use dispatcher_core::{Backoff, Fault};
use mongodb::error::{Error as DriverError, TRANSIENT_TRANSACTION_ERROR};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::fingerprint::Fingerprint;
use crate::limits::check_consumer;
use crate::offsets::{Advance, Step, Tracker};
use crate::receipt::Receipt;
use crate::receipts::Due;
use crate::refusal::{Cause, Refusal};
use crate::throttle::Throttle;
use crate::transaction::{self, TransactionHandle};
use crate::{EffectError, Error, ErrorKind, Receipts, Transaction, attempts};

/// As many as the bus makes by default.
const DUPLICATE_KEY_ATTEMPTS: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Bus middleware that runs the handler in a transaction with its message's receipt.
///
/// A repeat is acked without the handler. A different message with an id that has been applied
/// fails for good, and so does a message with no id. If a message or an event had no handler when
/// it first arrived, a replay delivers it to a handler that was added since.
///
/// A write that MongoDB can never accept fails for good, whatever the subscriber's `Retry`. A write
/// conflict, an outage or a fault of the deployment uses up none of the bus's attempts.
///
/// On a [stream](dispatcher_bus::Stream), the same transaction saves the message's offset, and the
/// subscription continues from there after a restart. Several instances may read at once.
///
/// Do not use a `Publisher` in the handler. The handler runs again after each write conflict, and
/// every run would send a message. Call [`Outbox::emit`](dispatcher_outbox::Outbox::emit) instead,
/// whose event is committed once, with the handler's other writes.
///
/// ```no_run
/// use dispatcher_bus::{Message, Subscriber};
/// use dispatcher_inbox::{Receipts, Transaction};
/// use dispatcher_outbox::{Event, Outbox};
/// use mongodb::bson::{Document, doc};
///
/// # fn example(receipts: Receipts) -> Result<Subscriber, dispatcher_inbox::Error> {
/// let outbox = Outbox::named("billing", "outbox");
/// let subscriber = Subscriber::new().middleware(receipts.middleware("billing")?).on(
///     "order.paid",
///     async move |order: Document, message: Message| {
///         let mut transaction = Transaction::of(&message)?;
///         let invoices = transaction.collection("invoices");
///         invoices.insert_one(doc! { "order": &order }).session(transaction.session()).await?;
///         let event = Event::new("invoice", order.get_str("id")?, "invoice.created", &order);
///         outbox.emit(transaction.session(), event).await?;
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
    warnings: Throttle,
    tracker: Tracker,
}

type IdOf = dyn Fn(&Message) -> Option<String> + Send + Sync;

impl Once {
    /// Deduplicates on what `id` returns, for senders whose message ids overlap. A repeat must get
    /// the same value. If you change `id` later, messages that were applied under their old ids are
    /// applied again when they repeat.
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
        Ok(Once {
            receipts: self.clone(),
            consumer: consumer.into(),
            id_of,
            warnings: Throttle::default(),
            tracker: Tracker::default(),
        })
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
        let in_stream = self.tracker.step().zip(message.stream_position());
        if in_stream.as_ref().is_some_and(|(step, at)| step.committed >= Some(at.offset)) {
            return Ok(());
        }
        let id = (self.id_of)(&message).unwrap_or_default();
        let mut receipt = Receipt::new(&self.consumer, &id).map_err(Failure::permanent)?;
        let (fingerprint, unhandled) =
            (Fingerprint::of(&message), next.events_without_handler(&message));
        (receipt.fingerprint, receipt.unhandled) = (Some(&fingerprint), &unhandled);

        let started = Instant::now();
        let mut backoff = Backoff::new(FIRST_WAIT, LONGEST_WAIT, fastrand::u64(..));
        loop {
            let applied = match &in_stream {
                Some((step, at)) => self.apply_at(step, *at, &receipt, &message, &next).await,
                None => self.apply(&receipt, &message, &next).await,
            };
            let reason = match applied {
                Ok(()) | Err(Rollback::Unhandled) => return Ok(()),
                Err(Rollback::Failed(failure)) => return Err(failure),
                Err(Rollback::Deployment(reason)) => reason,
            };
            if self.warnings.is_due() {
                tracing::warn!(consumer = &*self.consumer, "messages wait for MongoDB: {reason}");
            }
            message.without_slot(sleep(backoff.next_wait())).await;
            // A retryable failure or the bus's time limit would use up an attempt, and a requeue
            // does not. It does count towards a queue's delivery limit, so it is made seldom.
            if started.elapsed() >= self.receipts.access.timeout / 2 {
                return Err(Failure::requeue().with_reason(reason));
            }
        }
    }

    async fn saved_position(&self, stream: &str) -> Result<SavedPosition, BoxError> {
        match self.tracker.load(&self.receipts, &self.consumer, stream).await {
            Ok(position) => Ok(position.map_or(SavedPosition::Missing, SavedPosition::At)),
            Err(error) => Err(Fault::transient(with_fix(&error)).with_source(error).into()),
        }
    }
}

impl Once {
    async fn apply(
        &self,
        receipt: &Receipt<'_>,
        message: &Message,
        next: &Next,
    ) -> Result<(), Rollback> {
        let run = |transaction, due| run(message.clone(), next, transaction, due);
        let wait_for_lock = |wait| message.without_slot(sleep(wait));
        let applied = self.receipts.apply(slice::from_ref(receipt), wait_for_lock, run).await;
        applied.map(drop).map_err(judge)
    }

    /// Applies a stream's message, and saves its offset.
    async fn apply_at(
        &self,
        step: &Step,
        position: StreamPosition,
        receipt: &Receipt<'_>,
        message: &Message,
        next: &Next,
    ) -> Result<(), Rollback> {
        let expiry = &self.receipts.expiry().map_err(judge)?;
        let run = &Mutex::new(|transaction, due| run(message.clone(), next, transaction, due));
        let commit = async |has_effect: bool| {
            let work = |handle: TransactionHandle| async move {
                let advance = step.advance(position, &mut handle.open()?).await?;
                match advance {
                    Advance::Passed(saved) => return Ok(saved),
                    Advance::Gap => return Err(read_again()),
                    Advance::Next if has_effect => {
                        let receipts = slice::from_ref(receipt);
                        self.receipts.apply_in(handle, receipts, expiry, run).await?;
                    }
                    Advance::Next => {}
                }
                Ok(position.offset)
            };
            attempts::run(&self.receipts.access, sleep, work).await.map_err(judge)
        };
        let committed = match commit(true).await {
            // It gets no receipt, but the offset must move on before retention reaches it.
            Err(Rollback::Unhandled) => commit(false).await,
            committed => committed,
        };
        committed.map(|offset| self.tracker.note_committed(offset))
    }
}

/// Makes the subscription continue from the saved offset.
fn read_again() -> transaction::Failure {
    tracing::warn!("a stream's saved offset is behind this instance, which reads again from there");
    transaction::Failure::Final(Error::effect(Rollback::Failed(Failure::requeue())))
}

fn with_fix(error: &Error) -> String {
    match error.fix() {
        Some(fix) => format!("{error}; {fix}"),
        None => error.to_string(),
    }
}

fn judge(mut error: Error) -> Rollback {
    let reason = with_fix(&error);
    match (error.effect_error.take().map(|error| error.downcast()), error.kind()) {
        (Some(Ok(rollback)), _) => *rollback,
        (Some(Err(misuse)), _) => Rollback::Failed(Failure::permanent(misuse)),
        (None, ErrorKind::IdReused) => {
            Rollback::Failed(Failure::permanent(error).with_reason(reason))
        }
        (None, ErrorKind::EffectTimeout | ErrorKind::Aborted) => {
            let reason = reason.replace("the effect", "the handler");
            Rollback::Failed(Failure::retryable(error).with_reason(reason).blame_handler())
        }
        (None, _) => Rollback::Deployment(reason),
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
    next.run(message.clone()).await.map_err(|it| to_effect_error(it, message.attempt()))?;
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
    /// The message is not at fault, and goes through once the server or a setting is fixed.
    #[error("{0}")]
    Deployment(String),
    /// With no receipt, a replay can deliver it once it has a handler.
    #[error("no handler took the message")]
    Unhandled,
}

fn to_effect_error(failure: Failure, attempt: u32) -> EffectError {
    let emit_error = failure.downcast_ref().map(dispatcher_outbox::Error::kind);
    if emit_error == Some(dispatcher_outbox::ErrorKind::InvalidEvent) && failure.is_retryable() {
        return Rollback::Failed(failure.into_permanent()).into();
    }
    let refusal = match failure.downcast_ref::<DriverError>() {
        Some(error) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => {
            return error.clone().into();
        }
        Some(error) => Some(Refusal::of_driver(error)),
        None => failure.downcast_ref().map(Refusal::of_bson),
    };
    let Some(Refusal { cause, reason }) = refusal else { return Rollback::Failed(failure).into() };
    let failure = match cause {
        // The handler has decided for itself.
        _ if !failure.is_retryable() => failure,
        Cause::Message => failure.into_permanent(),
        Cause::OtherDocument if attempt >= DUPLICATE_KEY_ATTEMPTS => failure.into_permanent(),
        Cause::OtherDocument | Cause::Unknown => failure,
        Cause::Deployment => return Rollback::Deployment(reason).into(),
    };
    Rollback::Failed(failure.with_reason(reason)).into()
}
