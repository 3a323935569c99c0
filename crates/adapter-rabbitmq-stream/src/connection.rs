//! One connection: frames in and out, requests and heartbeats.
//!
//! It has no task of its own. It makes progress while it is polled, and closes when it is dropped.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use dispatcher_amqp_link::{Socket, StreamNode};
use dispatcher_core::Fault;
use futures_util::{SinkExt, StreamExt};
use rabbitmq_stream_protocol::Request;
use rabbitmq_stream_protocol::codec::Encoder;
use rabbitmq_stream_protocol::commands::heart_beat::HeartBeatCommand;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::fault;
use crate::frame::{Frame, key};

/// A chunk of a stream is one frame, whatever the broker's `frame_max`.
const MAX_INCOMING_BYTES: usize = 128 << 20;
/// The timer ticks twice in a heartbeat interval, and the broker may be silent for two intervals.
const MAX_SILENT_TICKS: u8 = 4;

pub(crate) struct Connection {
    pub(crate) node: StreamNode,
    frames: Framed<Box<dyn Socket>, LengthDelimitedCodec>,
    heartbeats: Option<Interval>,
    silent_ticks: u8,
    last_correlation_id: u32,
}

impl Connection {
    pub(crate) async fn open(node: &StreamNode) -> Result<Self, Fault> {
        let socket = node.connect().await.map_err(fault::of_socket)?;
        let frames =
            LengthDelimitedCodec::builder().max_frame_length(MAX_INCOMING_BYTES).new_framed(socket);
        let node = node.clone();
        Ok(Self { node, frames, heartbeats: None, silent_ticks: 0, last_correlation_id: 0 })
    }

    pub(crate) fn start_heartbeats(&mut self, seconds: u16) {
        let period = Duration::from_secs(seconds.max(1).into()) / 2;
        let mut timer = interval_at(Instant::now() + period, period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.heartbeats = Some(timer);
    }

    /// What is written here is sent while the connection is polled.
    pub(crate) fn output(&mut self) -> &mut BytesMut {
        self.frames.write_buffer_mut()
    }

    pub(crate) fn unsent_bytes(&self) -> usize {
        self.frames.write_buffer().len()
    }

    pub(crate) fn queue(&mut self, request: impl Into<Request>) -> Result<(), Fault> {
        let encoded = request.into().encode(&mut self.output().writer());
        encoded.map_err(|_| Fault::fatal("a name is too long for the stream protocol"))
    }

    /// Sends the request that `make` builds from a correlation id, and gives the rest of its
    /// response. Other frames are dropped meanwhile.
    pub(crate) async fn request<R: Into<Request>>(
        &mut self,
        make: impl FnOnce(u32) -> R,
    ) -> Result<Frame, Fault> {
        self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
        let id = self.last_correlation_id;
        self.queue(make(id))?;
        self.wait_for(|frame| {
            let is_response = frame.key & key::RESPONSE != 0 && frame.key != key::CREDIT_ERROR;
            is_response && frame.u32() == Ok(id)
        })
        .await
    }

    /// The next frame that is wanted, within the time for an answer.
    pub(crate) async fn wait_for(
        &mut self,
        mut is_wanted: impl FnMut(&mut Frame) -> bool,
    ) -> Result<Frame, Fault> {
        let limit = self.node.timeout();
        let wanted = async {
            loop {
                let mut frame = self.next_frame().await?;
                if is_wanted(&mut frame) {
                    return Ok(frame);
                }
            }
        };
        let answer = timeout(limit, wanted).await;
        answer.map_err(|_| fault::lost(format_args!("no answer in {limit:?}")))?
    }

    /// Cancel-safe.
    pub(crate) async fn next_frame(&mut self) -> Result<Frame, Fault> {
        poll_fn(|cx| self.poll_frame(cx)).await
    }

    /// Sends what is queued, and gives the next frame.
    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        if let Some(timer) = &mut self.heartbeats {
            let ticks = std::iter::from_fn(|| timer.poll_tick(cx).is_ready().then_some(())).count();
            if ticks > 0 {
                self.silent_ticks = self.silent_ticks.saturating_add(1);
                self.queue(HeartBeatCommand::default())?;
            }
        }
        let sent = SinkExt::<Bytes>::poll_flush_unpin(&mut self.frames, cx);
        let next = self.frames.poll_next_unpin(cx);
        // What the broker has said comes first, since it can explain a failed write.
        if next.is_pending() {
            if let Poll::Ready(Err(cause)) = sent {
                return Poll::Ready(Err(self.explain(&cause)));
            }
            if self.silent_ticks > MAX_SILENT_TICKS {
                return Poll::Ready(Err(fault::lost("the broker has missed its heartbeats")));
            }
        }
        let bytes = ready!(next).ok_or_else(|| fault::lost("the broker closed it"))?;
        let mut frame = Frame::new(bytes.map_err(|cause| self.explain(&cause))?.freeze())?;
        self.silent_ticks = 0;
        if frame.key == key::CLOSE {
            let (_correlation_id, _code) = (frame.u32()?, frame.u16()?);
            let reason = format!("the broker closed it: {:?}", frame.text()?);
            return Poll::Ready(Err(fault::lost(reason)));
        }
        Poll::Ready(Ok(frame))
    }

    fn explain(&self, cause: &std::io::Error) -> Fault {
        match self.node.tls_failure(&cause.to_string()) {
            Some(error) => fault::of_socket(error),
            None if cause.kind() == ErrorKind::InvalidData => fault::malformed(),
            None => fault::lost(cause),
        }
    }
}
