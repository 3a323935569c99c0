//! A task for each port, so that reading, publishing and saving overlap.

use std::pin::Pin;
use std::time::Duration;

use dispatcher_core::machine::{
    Call, Fact, Item, Publish, Receiver, SourceReply, SourceRequest, StoreReply, StoreRequest,
};
use dispatcher_core::{Entry, Fault, FaultClass, Publisher, Source, Store};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use crate::encode::Encoder;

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
pub(crate) struct Ports(Box<dyn FnOnce(Wires) -> [Task; 3] + Send>);

struct Wires {
    born: Instant,
    facts: Facts,
    source: Requests<SourceRequest>,
    store: Requests<StoreRequest>,
    links: watch::Receiver<Option<(Call, Outbox)>>,
}

/// The receiving end of one link's queue, which the publisher's task takes out.
type Outbox = std::sync::Arc<std::sync::Mutex<Option<mpsc::Receiver<Publish>>>>;

/// The running tasks. Dropping this cancels them.
pub(crate) struct Workers {
    tasks: JoinSet<()>,
    facts: mpsc::Receiver<Fact>,
    source: watch::Sender<Option<(Call, SourceRequest)>>,
    store: watch::Sender<Option<(Call, StoreRequest)>>,
    links: watch::Sender<Option<(Call, Outbox)>>,
    outbox: Option<mpsc::Sender<Publish>>,
    outbox_size: usize,
}

impl Ports {
    pub(crate) fn new(
        source: impl Source,
        publisher: impl Publisher,
        store: impl Store,
        encoder: impl Encoder,
    ) -> Self {
        Self(Box::new(|wires| {
            [
                Box::pin(serve(Reading(source, encoder), wires.source, wires.facts.clone())),
                Box::pin(serve(Keeping(store), wires.store, wires.facts.clone())),
                Box::pin(serve(
                    Publishing { publisher, born: wires.born, facts: wires.facts.clone() },
                    wires.links,
                    wires.facts,
                )),
            ]
        }))
    }

    pub(crate) fn start(self, born: Instant, max_in_flight: usize) -> Workers {
        let (fact_sender, facts) = mpsc::channel(16);
        let (source, store, links) =
            (watch::Sender::new(None), watch::Sender::new(None), watch::Sender::new(None));
        let wires = Wires {
            born,
            facts: fact_sender,
            source: source.subscribe(),
            store: store.subscribe(),
            links: links.subscribe(),
        };
        let mut tasks = JoinSet::new();
        for task in self.0(wires) {
            tasks.spawn(task.in_current_span());
        }
        let outbox_size = max_in_flight.min(Semaphore::MAX_PERMITS);
        Workers { tasks, facts, source, store, links, outbox: None, outbox_size }
    }
}

impl Workers {
    pub(crate) fn ask_source(&self, call: Call, request: SourceRequest) {
        self.source.send_replace(Some((call, request)));
    }

    pub(crate) fn ask_store(&self, call: Call, request: StoreRequest) {
        self.store.send_replace(Some((call, request)));
    }

    pub(crate) fn connect(&mut self, call: Call) {
        let (sender, receiver) = mpsc::channel(self.outbox_size);
        self.links.send_replace(Some((call, Outbox::new(Some(receiver).into()))));
        self.outbox = Some(sender);
    }

    pub(crate) fn publish(&mut self, publish: Publish) {
        // It has room for all that can be in flight, so this fails only once the link has. Closing
        // it makes sure that nothing overtakes the message.
        if self.outbox.as_ref().is_some_and(|outbox| outbox.try_send(publish).is_err()) {
            self.outbox = None;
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
        let Self { mut tasks, source, store, links, .. } = self;
        drop((source, store, links));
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
    let mut news = requests.changed().await;
    while news.is_ok() {
        let request = requests.borrow_and_update().clone();
        let work = async {
            if let Some((call, request)) = request {
                let _ = facts.send(worker.answer(call, request).await).await;
            }
            std::future::pending().await
        };
        news = tokio::select! {
            biased;
            news = requests.changed() => news,
            never = work => never,
        };
    }
    worker.close().await;
}

struct Reading<S, E>(S, E);

impl<S: Source, E: Encoder> Worker for Reading<S, E> {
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
                Ok(entries) => encode(entries, encoder).await.map(SourceReply::Read),
                Err(fault) => Err(fault),
            },
        };
        Fact::Source(call, reply)
    }
}

async fn encode(entries: Vec<Entry>, encoder: &mut impl Encoder) -> Result<Vec<Item>, Fault> {
    let mut items = Vec::with_capacity(entries.len());
    let mut bytes = 0;
    for entry in entries {
        if bytes >= ENCODE_SLICE {
            bytes = 0;
            tokio::task::yield_now().await;
        }
        items.push(match entry {
            Entry::Document(document) => {
                bytes += document.as_bytes().len();
                Item::Record(encoder.encode(&document))
            }
            Entry::Position(position) => Item::Position(position),
            Entry::Scanned(scan) => Item::Scanned(scan),
            Entry::End => Item::End,
            _ => {
                return Err(Fault::fatal("the source is newer than the runtime")
                    .with_fix("use one release of both"));
            }
        });
    }
    Ok(items)
}

struct Keeping<S>(S);

impl<S: Store> Worker for Keeping<S> {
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
            StoreRequest::Release => self.0.release().await.map(done),
        };
        Fact::Store(call, reply)
    }
}

struct Publishing<P> {
    publisher: P,
    born: Instant,
    facts: Facts,
}

impl<P: Publisher> Worker for Publishing<P> {
    type Request = Outbox;

    /// Lives as long as the link, and answers with what ended it.
    async fn answer(&mut self, call: Call, outbox: Outbox) -> Fact {
        let outbox = outbox.lock().ok().and_then(|mut outbox| outbox.take());
        let Err(fault) = self.run_link(call, outbox).await;
        Fact::Link(call, Err(fault))
    }

    async fn close(&mut self) {
        self.publisher.close().await;
    }
}

impl<P: Publisher> Publishing<P> {
    async fn run_link(
        &mut self,
        call: Call,
        outbox: Option<mpsc::Receiver<Publish>>,
    ) -> Result<std::convert::Infallible, Fault> {
        let given_up = || Fault::transient("the link was given up with messages waiting");
        let mut outbox = outbox.ok_or_else(given_up)?;
        self.publisher.connect().await?;
        let receiver = Receiver {
            size_limit: self.publisher.max_message_size(),
            destination: self.publisher.destination(),
        };
        let _ = self.facts.send(Fact::Link(call, Ok(receiver))).await;
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = outbox.recv_many(&mut batch, 256) => {
                    if count == 0 {
                        return Err(given_up());
                    }
                    for publish in batch.drain(..) {
                        if let Err(fault) = self.send(publish).await {
                            let last = timeout(LAST_OUTCOMES_TIME, self.pass_on_outcomes()).await;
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
    async fn pass_on_outcomes(&mut self) -> Fault {
        loop {
            match self.publisher.outcomes().await {
                Ok(outcomes) => drop(self.facts.send(Fact::Outcomes(outcomes)).await),
                Err(fault) => return fault,
            }
        }
    }

    async fn send(&mut self, Publish { tag, message, before }: Publish) -> Result<(), Fault> {
        if self.born.elapsed() >= before {
            return Err(Fault::transient("the lease ran out with messages waiting"));
        }
        match self.publisher.publish(tag, &message).await {
            Err(fault) if fault.class() == FaultClass::Poison => {
                let _ = self.facts.send(Fact::Rejected(tag, fault)).await;
                Ok(())
            }
            result => result,
        }
    }
}
