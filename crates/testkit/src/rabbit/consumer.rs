//! Collects a queue's messages, through broker restarts.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amqprs::channel::{BasicAckArguments, BasicConsumeArguments, BasicQosArguments};
use serde_json::json;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::{Amqp, Delivery};
use crate::background::BACKGROUND;
use crate::eventually;

/// Acknowledges and keeps every message of a queue, and reconnects until it is dropped.
#[derive(Debug)]
pub struct Consumer {
    received: Arc<Mutex<Vec<Delivery>>>,
    task: AbortHandle,
}

impl Consumer {
    /// Starts to consume `queue`, trying `uris` in turn.
    pub fn start(uris: Vec<String>, queue: &str) -> Self {
        Self::paced(uris, queue, Duration::ZERO)
    }

    /// Starts a slow consumer, which takes one message at a time and spends `pause` on it.
    pub fn paced(uris: Vec<String>, queue: &str, pause: Duration) -> Self {
        Self::spawn(uris, queue, pause, None)
    }

    /// Starts to read `stream` from `offset` on. A new connection goes on after the last message.
    pub fn of_stream(uris: Vec<String>, stream: &str, offset: i64) -> Self {
        Self::spawn(uris, stream, Duration::ZERO, Some(offset))
    }

    fn spawn(uris: Vec<String>, queue: &str, pause: Duration, first_offset: Option<i64>) -> Self {
        let received = Arc::new(Mutex::new(Vec::<Delivery>::new()));
        let (queue, into) = (queue.to_owned(), received.clone());
        let task = BACKGROUND.spawn(async move {
            for index in (0..uris.len()).cycle() {
                let mut subscription = BasicConsumeArguments::new(&queue, "");
                if let Some(first) = first_offset {
                    let last = into.lock().unwrap().last().and_then(Delivery::stream_offset);
                    let offset = last.map_or(first, |last| last + 1);
                    subscription.arguments(Amqp::table(&json!({ "x-stream-offset": offset })));
                }
                collect(&uris[index], subscription, pause, &into).await;
                sleep(Duration::from_millis(200)).await;
            }
        });
        Self { received, task: task.abort_handle() }
    }

    /// How many messages have arrived.
    pub fn count(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    /// The messages so far, in their order of arrival.
    pub fn received(&self) -> Vec<Delivery> {
        self.received.lock().unwrap().clone()
    }

    /// The message ids so far, in their order of arrival.
    pub fn ids(&self) -> Vec<String> {
        self.received.lock().unwrap().iter().map(|delivery| delivery.id().to_owned()).collect()
    }

    /// Waits until at least `count` messages have arrived, and returns all so far.
    pub async fn wait_for(&self, count: usize) -> Vec<Delivery> {
        eventually(&format!("{count} messages"), async || match self.count() {
            arrived if arrived < count => Err(format!("{arrived} arrived")),
            _ => Ok(self.received()),
        })
        .await
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Consumes until the connection fails.
async fn collect(
    uri: &str,
    subscription: BasicConsumeArguments,
    pause: Duration,
    into: &Mutex<Vec<Delivery>>,
) -> Option<()> {
    let subscribe = async {
        let amqp = Amqp::try_connect(uri).await?;
        let prefetch = if pause.is_zero() { 500 } else { 1 };
        amqp.channel().basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
        let subscription = amqp.channel().basic_consume_rx(subscription);
        subscription.await.map(|(_, messages)| (amqp, messages))
    };
    let (amqp, mut messages) = timeout(Duration::from_secs(20), subscribe).await.ok()?.ok()?;
    loop {
        let Ok(message) = timeout(Duration::from_millis(500), messages.recv()).await else {
            amqp.is_open().then_some(())?;
            continue;
        };
        let message = message?;
        let deliver = message.deliver?;
        into.lock().unwrap().push(Delivery::new(
            deliver.exchange(),
            deliver.routing_key(),
            deliver.redelivered(),
            message.basic_properties?,
            message.content.unwrap_or_default(),
        ));
        if !pause.is_zero() {
            sleep(pause).await;
        }
        amqp.channel()
            .basic_ack(BasicAckArguments::new(deliver.delivery_tag(), false))
            .await
            .ok()?;
    }
}
