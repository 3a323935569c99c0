//! A task for each port, so that reading, publishing and saving overlap.

use std::pin::Pin;
use std::time::Duration;

use bson::Bson;
use dispatcher_core::machine::{
    Call, Fact, Item, Publish, Receiver, SourceReply, SourceRequest, StoreReply, StoreRequest,
};
use dispatcher_core::{
    AppendLog, Deleter, Encoder, Entry, Fault, FaultClass, Producer, Publisher, Source, Store,
};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

const CLOSE_TIME: Duration = Duration::from_millis(500);
/// How long a link that has failed to take a message is still listened to.
const LAST_OUTCOMES_TIME: Duration = Duration::from_millis(250);
/// Encoding yields after this many bytes, so that confirms, and other feeds, are served meanwhile.
const ENCODE_SLICE: usize = 16 << 10;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;
type Facts = mpsc::Sender<Fact>;
/// The newest request, which cancels the one before it.
type Requests<T> = watch::Receiver<Option<(Call, T)>>;

/// The ports, with their types erased, before their tasks start.
pub(crate) struct Ports {
    required: Box<dyn FnOnce(Channels) -> [Task; 3] + Send>,
    deleter: Option<DeleterTask>,
    pub(crate) append_log: Option<AppendLog>,
}

type DeleterTask = Box<dyn FnOnce(Requests<Vec<Bson>>, Facts) -> Task + Send>;

struct Channels {
    started_at: Instant,
    facts: Facts,
    source: Requests<SourceRequest>,
    store: Requests<StoreRequest>,
    links: Requests<LinkRequest>,
}

/// The receiving end of one link's queue, which the publisher's task takes out.
type SendQueue = std::sync::Arc<std::sync::Mutex<Option<mpsc::Receiver<Publish>>>>;

type LinkRequest = (SendQueue, Option<Producer>);

/// The running tasks. Dropping this cancels them.
pub(crate) struct Workers {
    tasks: JoinSet<()>,
    facts: mpsc::Receiver<Fact>,
    source: watch::Sender<Option<(Call, SourceRequest)>>,
    store: watch::Sender<Option<(Call, StoreRequest)>>,
    deleter: watch::Sender<Option<(Call, Vec<Bson>)>>,
    links: watch::Sender<Option<(Call, LinkRequest)>>,
    queue: Option<mpsc::Sender<Publish>>,
    queue_size: usize,
}

impl Ports {
    pub(crate) fn new(
        source: impl Source,
        publisher: impl Publisher,
        store: impl Store,
        encoder: impl Encoder,
    ) -> Self {
        let append_log = publisher.append_log();
        let required = Box::new(|channels: Channels| -> [Task; 3] {
            [
                Box::pin(serve(
                    SourceWorker(source, encoder),
                    channels.source,
                    channels.facts.clone(),
                )),
                Box::pin(serve(StoreWorker(store), channels.store, channels.facts.clone())),
                Box::pin(serve(
                    PublisherWorker {
                        publisher,
                        started_at: channels.started_at,
                        facts: channels.facts.clone(),
                    },
                    channels.links,
                    channels.facts,
                )),
            ]
        });
        Self { required, deleter: None, append_log }
    }

    pub(crate) fn set_deleter(&mut self, deleter: impl Deleter) {
        self.deleter = Some(Box::new(|requests, facts| {
            Box::pin(serve(DeleterWorker(deleter), requests, facts))
        }));
    }

    pub(crate) fn has_deleter(&self) -> bool {
        self.deleter.is_some()
    }

    pub(crate) fn start(self, started_at: Instant, max_in_flight: usize) -> Workers {
        let (fact_sender, facts) = mpsc::channel(16);
        let (source, store, links) =
            (watch::Sender::new(None), watch::Sender::new(None), watch::Sender::new(None));
        let deleter = watch::Sender::new(None);
        let deleting = self.deleter.map(|task| task(deleter.subscribe(), fact_sender.clone()));
        let channels = Channels {
            started_at,
            facts: fact_sender,
            source: source.subscribe(),
            store: store.subscribe(),
            links: links.subscribe(),
        };
        let mut tasks = JoinSet::new();
        for task in (self.required)(channels).into_iter().chain(deleting) {
            tasks.spawn(task.in_current_span());
        }
        let queue_size = max_in_flight.min(Semaphore::MAX_PERMITS);
        Workers { tasks, facts, source, store, deleter, links, queue: None, queue_size }
    }
}

impl Workers {
    pub(crate) fn ask_source(&self, call: Call, request: SourceRequest) {
        self.source.send_replace(Some((call, request)));
    }

    pub(crate) fn ask_store(&self, call: Call, request: StoreRequest) {
        self.store.send_replace(Some((call, request)));
    }

    pub(crate) fn ask_deleter(&self, call: Call, ids: Vec<Bson>) {
        self.deleter.send_replace(Some((call, ids)));
    }

    pub(crate) fn connect(&mut self, call: Call, producer: Option<Producer>) {
        let (sender, receiver) = mpsc::channel(self.queue_size);
        self.links.send_replace(Some((call, (SendQueue::new(Some(receiver).into()), producer))));
        self.queue = Some(sender);
    }

    pub(crate) fn publish(&mut self, publish: Publish) {
        // It has room for all that can be in flight, so this fails only once the link has. Closing
        // it makes sure that nothing overtakes the message.
        if self.queue.as_ref().is_some_and(|queue| queue.try_send(publish).is_err()) {
            self.queue = None;
        }
    }

    /// Cancel-safe.
    pub(crate) async fn next_fact(&mut self) -> Fact {
        tokio::select! {
            biased;
            Some(fact) = self.facts.recv() => fact,
            Some(Err(error)) = self.tasks.join_next() => Fact::Broken(Fault::fatal(format!("an adapter failed: {error}"))),
            else => std::future::pending().await,
        }
    }

    pub(crate) async fn close(self) {
        let Self { mut tasks, source, store, deleter, links, .. } = self;
        drop((source, store, deleter, links));
        let _ = timeout(CLOSE_TIME, async { while tasks.join_next().await.is_some() {} }).await;
    }
}

/// A port that answers each request with a fact.
trait Worker: Send {
    type Request: Clone + Send + Sync;

    fn answer(&mut self, call: Call, request: Self::Request) -> impl Future<Output = Fact> + Send;

    fn close(&mut self) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }
}

async fn serve<W: Worker>(mut worker: W, mut requests: Requests<W::Request>, facts: Facts) {
    let mut changed = requests.changed().await;
    while changed.is_ok() {
        let request = requests.borrow_and_update().clone();
        let work = async {
            if let Some((call, request)) = request {
                let _ = facts.send(worker.answer(call, request).await).await;
            }
            std::future::pending().await
        };
        changed = tokio::select! {
            biased;
            changed = requests.changed() => changed,
            never = work => never,
        };
    }
    worker.close().await;
}

struct SourceWorker<S, E>(S, E);

impl<S: Source, E: Encoder> Worker for SourceWorker<S, E> {
    type Request = SourceRequest;

    async fn answer(&mut self, call: Call, request: SourceRequest) -> Fact {
        let Self(source, encoder) = self;
        let reply = match request {
            SourceRequest::Survey(beginning) => {
                beginning.survey(source).await.map(SourceReply::Surveyed)
            }
            SourceRequest::Open(position) => {
                source.open(&position).await.map(|()| SourceReply::Opened)
            }
            SourceRequest::OpenReplay(replay) => {
                source.open_replay(&replay).await.map(|()| SourceReply::Opened)
            }
            SourceRequest::Read(bytes) => match source.read(bytes).await {
                Ok(entries) => Ok(SourceReply::Read(encode(entries, encoder).await)),
                Err(fault) => Err(fault),
            },
        };
        Fact::Source(call, reply)
    }
}

async fn encode(entries: Vec<Entry>, encoder: &mut impl Encoder) -> Vec<Item> {
    let mut items = Vec::with_capacity(entries.len());
    let mut bytes = 0;
    for entry in entries {
        if bytes >= ENCODE_SLICE {
            bytes = 0;
            tokio::task::yield_now().await;
        }
        if let Entry::Document(document) = &entry {
            bytes += document.as_bytes().len();
        }
        items.push(Item::new(entry, encoder));
    }
    items
}

struct StoreWorker<S>(S);

impl<S: Store> Worker for StoreWorker<S> {
    type Request = StoreRequest;

    async fn answer(&mut self, call: Call, request: StoreRequest) -> Fact {
        let done = |()| StoreReply::Done;
        let reply = match request {
            StoreRequest::Acquire(ttl) => self.0.acquire(ttl).await.map(StoreReply::Acquired),
            StoreRequest::Load => {
                self.0.load().await.map(|state| StoreReply::Loaded(state.map(Box::new)))
            }
            StoreRequest::Renew(ttl) => self.0.renew(ttl).await.map(done),
            StoreRequest::Save(state) => self.0.save(&state).await.map(done),
            StoreRequest::Quarantine(record, reason) => {
                self.0.quarantine(&record, &reason).await.map(done)
            }
            StoreRequest::RecordHalt(fault) => self.0.record_halt(&fault).await.map(done),
            StoreRequest::Release => self.0.release().await.map(done),
        };
        Fact::Store(call, reply)
    }
}

struct DeleterWorker<D>(D);

impl<D: Deleter> Worker for DeleterWorker<D> {
    type Request = Vec<Bson>;

    async fn answer(&mut self, call: Call, ids: Vec<Bson>) -> Fact {
        Fact::Deleted(call, self.0.delete(&ids).await)
    }
}

struct PublisherWorker<P> {
    publisher: P,
    started_at: Instant,
    facts: Facts,
}

impl<P: Publisher> Worker for PublisherWorker<P> {
    type Request = LinkRequest;

    /// Lives as long as the link, and answers with what ended it.
    async fn answer(&mut self, call: Call, (queue, producer): LinkRequest) -> Fact {
        let queue = queue.lock().ok().and_then(|mut queue| queue.take());
        let Err(fault) = self.run_link(call, queue, producer).await;
        Fact::Link(call, Err(fault))
    }

    async fn close(&mut self) {
        self.publisher.close().await;
    }
}

impl<P: Publisher> PublisherWorker<P> {
    async fn run_link(
        &mut self,
        call: Call,
        queue: Option<mpsc::Receiver<Publish>>,
        producer: Option<Producer>,
    ) -> Result<std::convert::Infallible, Fault> {
        let abandoned = || {
            Fault::transient(
                "the connection to the broker was closed while messages waited; they will be \
                 sent again",
            )
        };
        let mut queue = queue.ok_or_else(abandoned)?;
        let last_messages = match &producer {
            Some(producer) => self.publisher.connect_as(producer).await?,
            None => self.publisher.connect().await.map(|()| Vec::new())?,
        };
        let receiver = Receiver {
            last_messages,
            size_limit: self.publisher.max_message_size(),
            destination: self.publisher.destination(),
        };
        let _ = self.facts.send(Fact::Link(call, Ok(receiver))).await;
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = queue.recv_many(&mut batch, 256) => {
                    if count == 0 {
                        return Err(abandoned());
                    }
                    for publish in batch.drain(..) {
                        if let Err(fault) = self.send(publish).await {
                            let last = timeout(LAST_OUTCOMES_TIME, self.forward_outcomes()).await;
                            let is_fatal = |last: &Fault| last.class() == FaultClass::Fatal;
                            return Err(last.ok().filter(is_fatal).unwrap_or(fault));
                        }
                    }
                }
                outcomes = self.publisher.outcomes() => {
                    let _ = self.facts.send(Fact::Outcomes(outcomes?)).await;
                }
            }
        }
    }

    /// If one message fails on every link, those before it would otherwise be repeated for ever.
    async fn forward_outcomes(&mut self) -> Fault {
        loop {
            match self.publisher.outcomes().await {
                Ok(outcomes) => drop(self.facts.send(Fact::Outcomes(outcomes)).await),
                Err(fault) => return fault,
            }
        }
    }

    async fn send(&mut self, publish: Publish) -> Result<(), Fault> {
        let Publish { tag, message, placement, before } = publish;
        self.publisher.ready().await?;
        if self.started_at.elapsed() >= before {
            return Err(Fault::transient(
                "the lease ran out with messages waiting; the feed's next owner will send them",
            ));
        }
        let result = match placement {
            Some(placement) => self.publisher.append(tag, &message, placement).await,
            None => self.publisher.publish(tag, &message).await,
        };
        match result {
            Err(fault) if fault.class() == FaultClass::Poison => {
                let _ = self.facts.send(Fact::Rejected(tag, fault)).await;
                let gap =
                    "the feed reconnects, so that no message passes one that cannot be published";
                placement.map_or(Ok(()), |_| Err(Fault::transient(gap)))
            }
            result => result,
        }
    }
}
