//! Publishes replies, with a bounded window of confirms.

use std::convert::Infallible;
use std::sync::Arc;

use dispatcher_amqp_link::{Confirm, ConfirmLink, Link};
use dispatcher_core::Fault;
use dispatcher_query::engine::{Engine, Outgoing, Ticket};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::board::Board;
use super::term::Term;
use super::{Handle, Setup};
use crate::amqp::{self, fault};

const WINDOW_BYTES: usize = 16 << 20;
/// What a small reply is charged, which bounds their number.
const LEAST_BYTES: usize = 16 << 10;

pub(super) struct Outbox {
    sender: Mutex<ConfirmLink<Receipt>>,
    link: Arc<Link>,
    window: Arc<Semaphore>,
    exchange: String,
    handle: Handle,
}

struct Receipt {
    ticket: Option<Ticket>,
    share: Option<OwnedSemaphorePermit>,
}

impl Outbox {
    pub(super) async fn open(setup: &Setup, board: &Arc<Board>) -> Result<Self, Fault> {
        let window = Arc::new(Semaphore::new(WINDOW_BYTES));
        let (board, handle, free) = (board.clone(), setup.handle.clone(), window.clone());
        let report = move |Receipt { ticket, share }, confirm| {
            drop(share);
            let is_taken = confirm != Confirm::Refused;
            if let Some(ticket) = &ticket {
                board.tell(|engine, now| engine.settled(ticket, is_taken, now));
            }
            let mut state = handle.state();
            state.status.replies += u64::from(is_taken && ticket.is_some());
            state.unconfirmed_since = (free.available_permits() < WINDOW_BYTES).then(Instant::now);
        };
        let sender =
            ConfirmLink::open(&setup.broker, "queryd replies", report).await.map_err(fault)?;
        Ok(Self {
            link: sender.link().clone(),
            sender: Mutex::new(sender),
            window,
            exchange: setup.topology.reply_exchange.clone(),
            handle: setup.handle.clone(),
        })
    }

    pub(super) async fn send_replies(&self, term: &Term) -> Result<Infallible, Fault> {
        let mut reservations = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                error = self.link.liveness().ended() => return Err(fault(error)),
                Some(reserved) = reservations.next() => reserved?,
                () = term.board.wait(Engine::next_outgoing_at) => {}
            }
            // Locked first, so that no `removed` can overtake a reply that was made before it.
            let mut sender = self.sender.lock().await;
            match term.board.ask(Engine::poll_outgoing) {
                Some(Outgoing::Reply { ticket, body }) => {
                    let key = ticket.key.clone();
                    self.publish(&mut sender, &key, body, None, Some(ticket)).await?;
                }
                Some(Outgoing::Reserve { key, up_to }) => {
                    reservations.push(reserve(term, key, up_to))
                }
                None => {}
            }
        }
    }

    /// Sends a refusal or a `removed`, once.
    pub(super) async fn notify(
        &self,
        key: &str,
        body: Vec<u8>,
        correlation_id: Option<&str>,
    ) -> Result<(), Fault> {
        self.publish(&mut *self.sender.lock().await, key, body, correlation_id, None).await
    }

    /// The broker's `max_message_size`, if a reply has gone over it.
    pub(super) fn size_limit(&self) -> Option<usize> {
        self.link.liveness().failure()?.size_limit()
    }

    pub(super) async fn close(&self) {
        self.link.close().await;
    }

    async fn publish(
        &self,
        sender: &mut ConfirmLink<Receipt>,
        key: &str,
        body: Vec<u8>,
        correlation_id: Option<&str>,
        ticket: Option<Ticket>,
    ) -> Result<(), Fault> {
        let cost = body.len().clamp(LEAST_BYTES, WINDOW_BYTES) as u32;
        let share = tokio::select! {
            biased;
            share = self.window.clone().acquire_many_owned(cost) => share.ok(),
            error = self.link.liveness().ended() => return Err(fault(error)),
        };
        let mut message = amqp::json(&self.exchange, key, body);
        if let Some(id) = correlation_id {
            message.properties.with_correlation_id(id);
        }
        self.handle.state().unconfirmed_since.get_or_insert_with(Instant::now);
        sender.publish(message, Receipt { ticket, share }).await.map_err(fault)
    }
}

async fn reserve(term: &Term, key: Arc<str>, up_to: i64) -> Result<(), Fault> {
    let is_stored = term.records.reserve(&key, up_to).await?;
    term.board.tell(|engine, now| match engine.sequence(&key) {
        Some(_) if !is_stored => Err(term.records.taken_over()),
        _ => {
            engine.reserved(&key, up_to, now);
            Ok(())
        }
    })
}
