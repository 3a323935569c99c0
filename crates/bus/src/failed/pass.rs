//! One pass through a failure queue, which leaves what stays whole and in its order.

use std::time::Duration;

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, BasicGetArguments, BasicNackArguments},
};
use dispatcher_amqp_link::Link;
use tokio::time::{Instant, sleep};

use super::{FailedMessage, FailedMessages};
use crate::{
    Error, ErrorKind,
    consume::copy::{Copier, History},
    message::Received,
    route::{DUE, FAILED},
};

/// A quorum queue shuffles what a closed channel held, and any returns beyond 32 outstanding.
const RETURNS_AT_ONCE: usize = 16;
/// Returned messages may never show in the count: someone else can take or purge them.
const RETURN_TIME: Duration = Duration::from_secs(2);

pub(super) struct Pass<'a> {
    of: &'a FailedMessages,
    /// Whatever is taken on it and not acked goes back when it closes.
    link: Link,
    copier: Copier,
    /// How many of the messages that were there at the start are still to be taken. `None` while
    /// that is in doubt: the broker gives 0 for a quorum queue that is slow or has no leader.
    untaken: Option<u32>,
    /// The tags of those that stay.
    staying: Vec<u64>,
    renewal: Renewal,
}

pub(super) struct Taken {
    pub(super) message: FailedMessage,
    tag: u64,
    original: BasicProperties,
    /// All but the body, which `message` has.
    received: Received,
    history: History,
}

enum Renewal {
    NotNeeded,
    Begun,
    Impossible,
}

impl<'a> Pass<'a> {
    pub(super) async fn start(of: &'a FailedMessages) -> Result<Self, Error> {
        let (link, count) = of.open().await?;
        let untaken = (count > 0).then_some(count);
        Ok(Self {
            of,
            copier: of.copier(&link)?,
            link,
            untaken,
            staying: Vec::new(),
            renewal: Renewal::NotNeeded,
        })
    }

    pub(super) async fn take(&mut self) -> Result<Option<Taken>, Error> {
        if self.untaken == Some(0) {
            return Ok(None);
        }
        let queue = self.of.queue()?;
        let get = BasicGetArguments::new(queue);
        let got =
            self.link.call("read a failed message", async |channel| channel.basic_get(get).await);
        let Some((got, wire, body)) = got.await? else { return Ok(None) };
        self.untaken = Some(match self.untaken {
            Some(untaken) => untaken - 1,
            None => self.link.find_queue(queue).await?,
        });
        let (mut received, mut history) =
            self.copier.read((got.exchange(), got.routing_key()), &wire, body);
        // Our copies have no `x-death`, so one that does was moved by the broker after them.
        let death = received.properties.headers.get("x-death");
        let death = death.and_then(|all| all[0]["reason"].as_str());
        history.reason = death.map(str::to_owned).or(history.reason);
        let message = FailedMessage {
            reason: history.reason.clone().unwrap_or_default(),
            attempts: history.attempts,
            failed_at: history.failed_at,
            routing_key: received.routing_key.clone(),
            properties: received.properties.clone(),
            body: std::mem::take(&mut received.body),
        };
        Ok(Some(Taken { message, tag: got.delivery_tag(), original: wire, received, history }))
    }

    /// Moves a message to the route's queue. `false` if it is too large to copy, and stays.
    pub(super) async fn redrive(&mut self, taken: Taken) -> Result<bool, Error> {
        let tag = taken.tag;
        let history = History { position: taken.history.position, ..History::default() };
        // The operator has accepted the repaired properties.
        let received = Received { was_repaired: false, ..taken.received };
        let moved =
            self.send(Taken { history, received, ..taken }, self.of.topology.inbox()?, DUE).await;
        self.staying.extend((!matches!(moved, Ok(true))).then_some(tag));
        moved
    }

    /// Leaves a message in the queue. One near the delivery limit is replaced by a copy, whose
    /// count starts again, and so are the later ones, to keep their order.
    pub(super) async fn leave(&mut self, taken: Taken) -> Result<(), Error> {
        let is_due = match self.renewal {
            Renewal::NotNeeded => taken.message.properties.is_near_delivery_limit(),
            Renewal::Begun => true,
            Renewal::Impossible => false,
        };
        let tag = taken.tag;
        if is_due && self.renew(taken).await? {
            self.renewal = Renewal::Begun;
        } else {
            self.staying.push(tag);
        }
        Ok(())
    }

    /// Gives back the messages that stay.
    pub(super) async fn finish(self) -> Result<(), Error> {
        let queue = self.of.queue()?;
        for tags in self.staying.chunks(RETURNS_AT_ONCE) {
            let wanted = self.link.find_queue(queue).await?.saturating_add(tags.len() as u32);
            for &tag in tags {
                let nack = BasicNackArguments::new(tag, false, true);
                let action = "give back a failed message";
                self.link.call(action, async move |channel| channel.basic_nack(nack).await).await?;
            }
            if !self.reaches(queue, wanted).await? {
                break;
            }
        }
        self.link.close().await;
        Ok(())
    }

    async fn reaches(&self, queue: &str, count: u32) -> Result<bool, Error> {
        let started = Instant::now();
        while self.link.find_queue(queue).await? < count {
            if started.elapsed() > RETURN_TIME {
                return Ok(false);
            }
            sleep(Duration::from_millis(1)).await;
        }
        Ok(true)
    }

    async fn renew(&mut self, taken: Taken) -> Result<bool, Error> {
        let queue = self.of.queue()?;
        match self.send(taken, queue, FAILED).await {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => {
                tracing::error!(queue, %error, "a failed message cannot be renewed");
                self.renewal = Renewal::Impossible;
            }
        }
        tracing::error!(queue, "if the queue has a delivery limit, more listings will drop it");
        Ok(false)
    }

    /// Acks the message once `queue` has its copy. `false` if it is too large to copy.
    async fn send(&self, taken: Taken, queue: &str, key: &str) -> Result<bool, Error> {
        let copy = self.copier.write(&taken.original, &taken.received, &taken.history)?;
        match self.of.publish(queue, key, copy, taken.message.body).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                tracing::error!(queue = self.of.queue()?, %error, "a message cannot be copied");
                return Ok(false);
            }
            published => published?,
        }
        let ack = BasicAckArguments::new(taken.tag, false);
        self.link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
        Ok(true)
    }
}
