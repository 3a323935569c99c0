//! The task that hands a stream's messages to the handlers, through any number of connections.

use std::{sync::Arc, time::Duration};

use dispatcher_io::Reconnect;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    connection::{Connection, Entry},
    cursor::Cursor,
    options::Stream,
};
use crate::{
    Error, ErrorKind, EventKind, Failure, Message, SavedPosition,
    consume::{
        metrics::Metrics,
        options::ConsumeOptions,
        pipeline::{Pipeline, Verdict},
        prefetch::Prefetch,
        progress::{Pending, Progress},
        status::Status,
    },
    message::Received,
    state::BrokerState,
};

const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How much of a failure's text goes into the outage.
const REASON_BYTES: usize = 1024;

pub(super) struct Reader {
    state: Arc<BrokerState>,
    stream: Stream,
    pipeline: Arc<Pipeline>,
    handler_timeout: Duration,
    prefetch: Arc<Prefetch>,
    progress: Arc<Progress>,
    /// The message in hand. It outlasts a requeue, so that endless requeues count as a stall.
    pending: Option<Pending>,
    metrics: Metrics,
    status: watch::Sender<Status>,
    stopping: CancellationToken,
    /// Where the subscription began, for when middleware has no saved position.
    origin: Cursor,
    cursor: Cursor,
}

/// Why a connection is no longer read.
enum Ending {
    Stopped,
    Lost(Error),
    /// Nothing has failed, but the next message has to come from a new connection.
    Reopen,
    /// A message has failed for good.
    Halted(Error),
}

impl Reader {
    /// Makes the first connection, and spawns the task that runs until `stopping` is cancelled.
    pub(super) async fn start(
        state: &Arc<BrokerState>,
        stream: Stream,
        consuming: &ConsumeOptions,
        pipeline: Arc<Pipeline>,
        stopping: &CancellationToken,
    ) -> Result<watch::Receiver<Status>, Error> {
        let running = state.subscriptions.token();
        let mut this = Self {
            state: state.clone(),
            pipeline,
            handler_timeout: consuming.handler_timeout,
            prefetch: Prefetch::new(consuming.prefetch, consuming.prefetch_bytes),
            progress: Progress::new(consuming.stall_timeout()),
            pending: None,
            metrics: Metrics::labelled(stream.name.clone()),
            status: watch::Sender::default(),
            stopping: stopping.clone(),
            origin: stream.start.into(),
            cursor: stream.start.into(),
            stream,
        };
        let opened = stopping.run_until_cancelled(this.open()).await;
        let (connection, status) = (opened.ok_or_else(Error::closed)??, this.status.subscribe());
        tokio::spawn(async move {
            let stalls = this.watch_for_stalls();
            tokio::select! {
                () = this.run(connection) => {}
                () = stalls => {}
            }
            this.status.send_modify(|status| status.outage = Some(Error::closed()));
            drop((this, running));
        });
        Ok(status)
    }

    async fn open(&mut self) -> Result<Connection, Error> {
        let name = &self.stream.name;
        match self.pipeline.chain.saved_position(name).await? {
            SavedPosition::Unsupported => {}
            SavedPosition::Missing => self.cursor = self.origin,
            SavedPosition::At(position) => self.cursor = Cursor::after(position),
        }
        let connection =
            Connection::open(&self.state.connector, name, self.cursor, &self.prefetch).await?;
        // `Start::After` has no digest, which later connections need to recognise the message.
        if let Some(position) = connection.resumed_after {
            if self.origin == self.cursor {
                self.origin = Cursor::after(position);
            }
            self.cursor = Cursor::after(position);
        }
        Ok(connection)
    }

    async fn run(&mut self, first: Connection) {
        let (stopping, mut reconnect) = (self.stopping.clone(), Reconnect::default());
        let mut opened = Ok(first);
        loop {
            let ending = match opened {
                Ok(connection) => self.serve(connection).await,
                Err(error) => Ending::Lost(error),
            };
            match ending {
                Ending::Stopped => return,
                Ending::Reopen => {}
                Ending::Lost(error) => {
                    self.pending = None;
                    self.report_outage(Some(error));
                    stopping.run_until_cancelled(reconnect.wait()).await;
                }
                Ending::Halted(error) => {
                    tracing::error!(queue = self.stream.name, fix = error.fix(), "{error}");
                    self.pending = None;
                    self.status.send_modify(|status| status.outage = Some(error));
                    return stopping.cancelled().await;
                }
            }
            let Some(next) = stopping.run_until_cancelled(self.open()).await else { return };
            opened = next;
        }
    }

    async fn serve(&mut self, mut connection: Connection) -> Ending {
        self.report_outage(None);
        let (stopping, drain_timeout) = (self.stopping.clone(), self.state.drain_timeout);
        let drained = async {
            stopping.cancelled().await;
            sleep(drain_timeout).await;
        };
        let ending = tokio::select! {
            ending = self.read(&mut connection) => ending,
            () = drained => Ending::Stopped,
        };
        connection.close().await;
        ending
    }

    async fn read(&mut self, connection: &mut Connection) -> Ending {
        loop {
            let Entry { tag, position, received, reservation } =
                match self.stopping.run_until_cancelled(connection.next()).await {
                    Some(Ok(Some(entry))) => entry,
                    Some(Ok(None)) => return Ending::Reopen,
                    Some(Err(error)) => return Ending::Lost(error),
                    None => return Ending::Stopped,
                };
            // "First" or a time may mean a later message by the next connection.
            if !matches!(self.cursor, Cursor::Known(_)) {
                (self.origin, self.cursor) = (Cursor::before(position), Cursor::before(position));
            }
            self.pending.get_or_insert_with(|| self.progress.add());
            if self.stream.skipped.contains(&position.offset) {
                let (queue, offset) = (&self.stream.name, position.offset);
                tracing::warn!(queue, offset, "a message is skipped, as `Stream::skip` asks");
            } else if let Err(ending) = self.handle(position.offset, received).await {
                return ending;
            }
            self.pending.take().inspect(Pending::note_finished);
            self.cursor = Cursor::after(position);
            drop(reservation);
            connection.ack(tag).await;
        }
    }

    /// A lost connection does not cancel this, since the broker gives the message to no one else.
    async fn handle(&self, offset: u64, received: Received) -> Result<(), Ending> {
        let (name, pipeline) = (&self.stream.name, &self.pipeline);
        let (mut message, mut undecodable) = pipeline.decode(received, 1);
        loop {
            let verdict = match undecodable.take() {
                Some(failure) => Verdict::Fail(failure),
                None => self.attempt(&message).await,
            };
            match verdict {
                Verdict::Done => {
                    self.metrics.handled.increment(1);
                    return Ok(());
                }
                Verdict::Requeue => {
                    self.wait(pipeline.stages.retry.wait(1)).await?;
                    return Err(Ending::Reopen);
                }
                Verdict::Retry(wait, failure) => {
                    self.metrics.retried.increment(1);
                    pipeline.report(name, &message, EventKind::Retry, &failure);
                    self.wait(wait).await?;
                    message.attempt += 1;
                }
                Verdict::Fail(failure) => {
                    self.metrics.failed.increment(1);
                    pipeline.report(name, &message, failure.kind, &failure);
                    return Err(Ending::Halted(halted(name, offset, &failure)));
                }
            }
        }
    }

    async fn attempt(&self, message: &Message) -> Verdict {
        let (limit, started) = (self.handler_timeout, Instant::now());
        let verdict = timeout(limit, self.pipeline.attempt(&self.stream.name, message)).await;
        self.metrics.handler_time.record(started.elapsed());
        verdict.unwrap_or_else(|_| self.pipeline.judge(message, Failure::timed_out(limit)))
    }

    async fn wait(&self, time: Duration) -> Result<(), Ending> {
        self.stopping.run_until_cancelled(sleep(time)).await.ok_or(Ending::Stopped)
    }

    fn report_outage(&self, outage: Option<Error>) {
        self.status.send_modify(|status| status.set_outage(&self.stream.name, outage));
    }

    /// Never ends.
    fn watch_for_stalls(&self) -> impl Future<Output = ()> + use<> {
        let (name, status) = (self.stream.name.clone(), self.status.clone());
        let (progress, mut last_progress) = (self.progress.clone(), Instant::now());
        async move {
            loop {
                sleep(STALL_CHECK_INTERVAL).await;
                let stall = progress.check(&mut last_progress).err();
                let stall = stall.map(|it| it.with_fix("look in the log for a message's retries"));
                status.send_modify(|status| status.set_stall(&name, stall));
            }
        }
    }
}

fn halted(stream: &str, offset: u64, failure: &Failure) -> Error {
    let reason = Failure::cut(&failure.to_string(), REASON_BYTES);
    let cause = format!(
        "the subscription has halted at offset {offset} of the stream {stream:?}, where a message \
         has failed for good: {reason}"
    );
    let remedy = match failure.kind {
        EventKind::UnhandledEvent => "check the envelope, or add a handler, as for `Types::any()`,",
        _ => "correct the cause",
    };
    let fix = format!(
        "{remedy} and start the subscription again; to give the message up, add \
         `Stream::skip({offset})`"
    );
    Error::new(ErrorKind::Stalled, cause).with_fix(&fix)
}
