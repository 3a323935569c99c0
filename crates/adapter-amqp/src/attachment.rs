//! What a publisher has from one `connect` to the next: its own connection, or the use of the pool's.

use std::{sync::Arc, time::Duration};

use dispatcher_amqp_link::{Liveness, Publication};
use dispatcher_core::{Fault, Outcome, Tag};
use tokio::time::{Instant, timeout};

use crate::{
    fault,
    pool::{Pool, Turn},
    session::{Answers, Receipt, Session},
};

/// How long a busy feed keeps a shared connection while others wait.
const TURN_TIME: Duration = Duration::from_millis(100);
/// How long it then pauses for its confirms, without which it cannot give the connection back.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The wait after a pause that was too short.
const RETRY_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Attachment {
    /// A feed that shares has one only while it has messages in flight.
    session: Option<Session>,
    sharing: Option<Sharing>,
    answers: Arc<Answers>,
    was_refused: bool,
}

struct Sharing {
    pool: Arc<Pool>,
    monitor: Liveness,
    /// With the time at which it ends if others wait.
    turn: Option<(Turn, Instant)>,
}

impl Attachment {
    pub(crate) fn own(session: Session) -> Self {
        Self { session: Some(session), sharing: None, answers: Arc::default(), was_refused: false }
    }

    pub(crate) fn shared(pool: Arc<Pool>, monitor: Liveness) -> Self {
        let sharing = Some(Sharing { pool, monitor, turn: None });
        Self { session: None, sharing, answers: Arc::default(), was_refused: false }
    }

    /// Whether it has to be given a connection before it can publish. It fails if the broker has
    /// been lost since the last message, because the exchange may have been lost with it.
    pub(crate) fn needs_session(&self) -> Result<bool, Fault> {
        match (&self.session, self.failure()) {
            (None, Some(fault)) => Err(fault),
            (session, _) => Ok(session.is_none()),
        }
    }

    pub(crate) fn lend(&mut self, session: Session, turn: Turn) {
        self.session = Some(session);
        if let Some(sharing) = &mut self.sharing {
            sharing.turn = Some((turn, Instant::now() + TURN_TIME));
        }
    }

    pub(crate) async fn publish(&mut self, message: Publication, tag: Tag) -> Result<(), Fault> {
        let session = self.session.as_mut().ok_or_else(fault::not_connected)?;
        let receipt = Receipt { tag, answers: self.answers.clone() };
        session.publishing.publish(message, receipt).await.map_err(fault::of_message)?;
        if let Some(Sharing { pool, turn: Some((_, ends_at)), .. }) = &mut self.sharing
            && pool.is_exhausted()
            && Instant::now() >= *ends_at
        {
            *ends_at = Instant::now() + RETRY_TIME;
            // Boxed, so that this rare step does not swell every call's future.
            let _ = Box::pin(timeout(LONGEST_PAUSE, session.publishing.settled())).await;
            self.give_back_if_settled();
        }
        Ok(())
    }

    /// It is cancel-safe.
    pub(crate) async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        loop {
            self.give_back_if_settled();
            // Read first: the confirms that came before a failure must be handed over before it.
            let failure = self.failure();
            let outcomes = self.answers.take();
            if !outcomes.is_empty() {
                self.was_refused |= outcomes.iter().any(|(_, it)| *it == Outcome::Refused);
                return Ok(outcomes);
            }
            if let Some(failure) = failure {
                return Err(failure);
            }
            let ended = async {
                match (&mut self.session, &self.sharing) {
                    (Some(session), _) => session.publishing.ended().await,
                    (None, Some(sharing)) => sharing.monitor.ended().await,
                    (None, None) => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                () = self.answers.arrived() => {}
                _ = ended => {}
            }
        }
    }

    /// Gives the connection that is left, which no other feed may use.
    pub(crate) fn end(mut self) -> Option<Session> {
        self.give_back_if_settled();
        if let Some(sharing) = self.sharing.as_ref().filter(|_| self.was_refused) {
            sharing.pool.close_refusing_spares();
        }
        self.session
    }

    /// With messages in flight, only their own connection counts: giving up on it would repeat them.
    fn failure(&self) -> Option<Fault> {
        let liveness = match &self.session {
            Some(session) => session.link().liveness(),
            None => &self.sharing.as_ref()?.monitor,
        };
        liveness.failure().cloned().map(fault::transient)
    }

    fn give_back_if_settled(&mut self) {
        let is_done = |session: &mut Session| session.publishing.is_settled() && session.is_alive();
        if let Some(sharing) = &mut self.sharing
            && let Some(session) = self.session.take_if(is_done)
        {
            sharing.pool.give_back(session);
            sharing.turn = None;
        }
    }
}
