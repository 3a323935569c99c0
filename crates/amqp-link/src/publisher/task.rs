//! The task that owns a publisher's connection, and carries out the actions of its outbox.

use std::{borrow::Borrow, sync::Arc};

use dispatcher_core::publishing::{Action, Attempt, Loss, MessageId};
use futures_util::future::OptionFuture;
use tokio::{task::JoinHandle, time::sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::state::{Declare, Shared};
use crate::{Confirm, Connector, Error, ErrorKind, Link, Publication, PublishLink, listener::lost};

/// A broker under an alarm reads nothing, not even a close, so a replaced connection stays open
/// with its messages in memory. No further connection is made while this many are closing.
const MAX_CLOSING: usize = 2;

pub(super) struct PublishTask<D: Declare> {
    connector: Connector,
    name: String,
    shared: Arc<Shared<D>>,
    declarer: D,
    link: Option<PublishLink<Attempt>>,
    closing: Vec<JoinHandle<()>>,
    /// The connection that has just ended over too large a message.
    refused: Option<Arc<Link>>,
    /// The broker's limit, if the connection before this one ended over a larger message.
    max_message_size: Option<usize>,
}

impl<D: Declare> PublishTask<D> {
    pub(super) async fn open(
        connector: &Connector,
        name: &str,
        shared: Arc<Shared<D>>,
        declarer: D,
    ) -> Result<Self, Error> {
        let (connector, name) = (connector.clone(), name.to_owned());
        let (link, closing, refused, max_message_size) = Default::default();
        let mut task =
            Self { connector, name, shared, declarer, link, closing, refused, max_message_size };
        task.connect().await?;
        Ok(task)
    }

    pub(super) async fn run(mut self, stop: CancellationToken, _stopped: DropGuard) {
        // The work is polled first, so what can be sent without waiting goes out before a stop.
        tokio::select! {
            biased;
            () = async { while self.step().await.is_some() {} } => {}
            () = stop.cancelled() => {}
        }
        self.shared.close();
        if let Some(link) = self.link.take() {
            link.link().close().await;
        }
    }

    async fn step(&mut self) -> Option<()> {
        if let Some(error) = self.failure() {
            self.disconnected(error);
        }
        let shared = self.shared.clone();
        let changed = shared.changed.notified();
        // The message is cloned, so that the outbox is unlocked while the action runs.
        let action = shared.inspect(|outbox, now| match outbox.poll(now) {
            Action::Connect => Action::Connect,
            Action::Send(id, request) => Action::Send(id, request.message.clone()),
            Action::Disconnect => Action::Disconnect,
            Action::Wait(until) => Action::Wait(until),
        });
        match action? {
            Action::Connect => {
                if let Err(error) = Box::pin(self.connect()).await {
                    self.report_outage(&error);
                    self.end_connection(Loss::Connection, &error);
                }
            }
            Action::Send(id, message) => {
                // After a loss the message is not at fault, and waits for the next connection.
                if let Err(error) = self.send(id, &message).await
                    && self.failure().is_none()
                    && let Some(Some(request)) = shared.change(|outbox, _| outbox.remove(id))
                {
                    request.answer(Err(error));
                }
            }
            Action::Disconnect => {
                tracing::info!(
                    connection = self.name,
                    "reconnecting, because the broker refused a message or was slow to confirm \
                     one"
                );
                self.closing.extend(self.link.as_ref().map(|link| link.link().start_closing()));
                self.end_connection(Loss::Planned, &lost());
            }
            Action::Wait(until) => {
                let deadline = until.and_then(|until| shared.started.checked_add(until));
                let ended = self.link.as_mut().map(PublishLink::ended);
                tokio::select! {
                    biased;
                    () = changed => {}
                    Some(_) = OptionFuture::from(ended) => {}
                    Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {}
                }
            }
        }
        Some(())
    }

    async fn connect(&mut self) -> Result<(), Error> {
        let refused = self.refused.take();
        self.closing.retain(|task| !task.is_finished());
        if self.closing.len() >= MAX_CLOSING {
            return Err(Error::blocked("the broker is up, but confirms nothing"));
        }
        let shared = self.shared.clone();
        let report = move |attempt, confirm| {
            let request = shared.change(|outbox, now| match confirm {
                Confirm::Refused => outbox.nacked(attempt, now),
                Confirm::Taken | Confirm::Unroutable => outbox.confirmed(attempt, now),
            });
            if let Some(request) = request.flatten() {
                request.answer(Ok(confirm));
            }
        };
        let link = PublishLink::open(&self.connector, &self.name, report).await?;
        self.max_message_size = refused.and_then(|refused| refused.size_limit_for(link.link()));
        self.link = Some(link);
        self.declarer.reset();
        self.shared.inspect(|outbox, now| outbox.connected(now));
        if self.shared.state().outage.take().is_some() {
            tracing::info!(connection = self.name, "reconnected");
        }
        Ok(())
    }

    async fn send(&mut self, id: MessageId, message: &D::Message) -> Result<(), D::Error> {
        let publication: &Publication = message.borrow();
        let size = publication.body.len();
        if let Some(limit) = self.max_message_size.filter(|limit| size > *limit) {
            return Err(Error::too_large(size, limit).into());
        }
        self.declarer.declare(message).await?;
        let link = self.link.as_mut().ok_or_else(lost)?;
        if link.link().liveness().failure().is_none()
            && let Some(Some(attempt)) = self.shared.inspect(|outbox, now| outbox.sent(id, now))
        {
            // amqprs queues 8,192 frames, which is more than the window holds, so this never waits
            // for the broker to read.
            link.publish(publication.clone(), attempt).await?;
        }
        Ok(())
    }

    fn failure(&self) -> Option<Error> {
        self.link.as_ref()?.link().liveness().failure().cloned()
    }

    fn disconnected(&mut self, error: Error) {
        self.refused = error.size_limit().and(self.link.as_ref()).map(|link| link.link().clone());
        let loss = match error.kind() {
            _ if self.refused.is_some() => Loss::Planned,
            ErrorKind::Refused(404) => Loss::DestinationMissing,
            ErrorKind::Refused(_)
                if error.message().contains("access to exchange")
                    || error.is_about_internal_exchange() =>
            {
                Loss::DestinationForbidden
            }
            ErrorKind::Refused(_) => Loss::MessageRejected,
            _ => Loss::Connection,
        };
        self.report_outage(&error);
        self.end_connection(loss, &error);
    }

    fn report_outage(&self, error: &Error) {
        tracing::warn!(%error, connection = self.name, "reconnecting");
        self.shared.state().outage = Some(error.clone());
    }

    fn end_connection(&mut self, loss: Loss, error: &Error) {
        self.link = None;
        let failed = self.shared.change(|outbox, now| {
            outbox.disconnected(loss, now, |a, b| {
                let [a, b]: [&Publication; 2] = [a, b].map(|it| D::Message::borrow(&it.message));
                a.exchange == b.exchange
            })
        });
        failed.into_iter().flatten().for_each(|request| request.answer(Err(error.clone().into())));
    }
}

/// Leaves no caller waiting when the runtime shuts down.
impl<D: Declare> Drop for PublishTask<D> {
    fn drop(&mut self) {
        self.shared.close();
    }
}
