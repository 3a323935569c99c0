//! A client with a private query for each customer.
//!
//! The clients share one connection and one queue. A reply is only given a time when it arrives,
//! and is parsed after the measurement, so that the clients take little from the servers' cores.

use std::time::{Duration, Instant};

use amqprs::BasicProperties;
use amqprs::channel::{BasicConsumeArguments, BasicPublishArguments, QueueDeclareArguments};
use anyhow::{Context, Result, ensure};
use dispatcher_testkit::{Amqp, QuerySite, TEST_TIMEOUT};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::orders::{COLLECTION, LIMIT, Order};

/// More replies than one measurement brings.
const UNREAD_REPLIES: usize = 100_000;

pub(super) struct Clients<'a> {
    amqp: &'a Amqp,
    queue: String,
    register_exchange: String,
    requests: Vec<String>,
    arrivals: mpsc::Receiver<(Instant, Vec<u8>)>,
    /// Each customer's results, in their order of arrival.
    pub(super) received: Vec<Vec<Received>>,
    _consumer: JoinSet<()>,
}

pub(super) struct Received {
    pub(super) at: Instant,
    pub(super) orders: Vec<Order>,
    pub(super) json_bytes: usize,
}

#[derive(Deserialize)]
struct Results<'a> {
    name: &'a str,
    #[serde(borrow)]
    documents: &'a RawValue,
}

impl<'a> Clients<'a> {
    /// Binds every client's reply key, and registers nothing yet.
    pub(super) async fn connect(amqp: &'a Amqp, site: &QuerySite, count: usize) -> Result<Self> {
        let declare = QueueDeclareArguments::exclusive_server_named();
        let (queue, ..) = amqp.channel().queue_declare(declare).await?.context("no queue")?;
        let mut requests = Vec::new();
        for customer in 0..count {
            let reply_key = format!("{:032x}", fastrand::u128(..));
            amqp.bind(&queue, &site.name("cq.client.callback.ex"), &reply_key).await;
            let request = json!({
                "name": customer.to_string(),
                "reply_key": reply_key,
                "ttl": "1h",
                "database": site.database.name(),
                "collection": COLLECTION,
                "query": { "customer": customer, "status": "open" },
                "sort": { "total": -1 },
                "limit": LIMIT,
            });
            requests.push(request.to_string());
        }

        let consume = BasicConsumeArguments::new(&queue, "").manual_ack(false).finish();
        let (_, mut messages) = amqp.channel().basic_consume_rx(consume).await?;
        let (arrived, arrivals) = mpsc::channel(UNREAD_REPLIES);
        let mut consumer = JoinSet::new();
        consumer.spawn(async move {
            while let Some(message) = messages.recv().await {
                let arrival = (Instant::now(), message.content.unwrap_or_default());
                if arrived.send(arrival).await.is_err() {
                    break;
                }
            }
        });
        Ok(Self {
            amqp,
            queue,
            register_exchange: site.name("cq.client.register.ex"),
            requests,
            arrivals,
            received: (0..count).map(|_| Vec::new()).collect(),
            _consumer: consumer,
        })
    }

    /// Registers every query at once, and returns the time until the last one has its result.
    pub(super) async fn register(&mut self) -> Result<Duration> {
        let began = Instant::now();
        for request in &self.requests {
            let to = BasicPublishArguments::new(&self.register_exchange, "");
            let body = request.clone().into_bytes();
            self.amqp.channel().basic_publish(BasicProperties::default(), body, to).await?;
        }
        let mut arrivals = Vec::new();
        while arrivals.len() < self.requests.len() {
            arrivals.push(self.next().await.context("a registration got no reply")?);
        }
        arrivals.into_iter().try_for_each(|arrival| self.parse(arrival))?;

        let mut last = began;
        for customer in 0..self.received.len() {
            let first = |all: &[Received]| all.iter().map(|one| one.at).find(|at| *at >= began);
            self.wait_until(customer, |all| first(all).is_some()).await?;
            last = last.max(first(&self.received[customer]).unwrap_or(began));
        }
        Ok(last - began)
    }

    /// Reads replies until this customer's results meet the condition.
    pub(super) async fn wait_until(
        &mut self,
        customer: usize,
        is_met: impl Fn(&[Received]) -> bool,
    ) -> Result<()> {
        while let Ok(arrival) = self.arrivals.try_recv() {
            self.parse(arrival)?;
        }
        while !is_met(&self.received[customer]) {
            let arrival = self.next().await;
            self.parse(arrival.with_context(|| format!("customer {customer} lacks a result"))?)?;
        }
        Ok(())
    }

    /// Otherwise the broker would delete the bindings during the next measurement.
    pub(super) async fn delete_queue(&self) {
        self.amqp.delete_queue(&self.queue).await;
    }

    async fn next(&mut self) -> Option<(Instant, Vec<u8>)> {
        timeout(TEST_TIMEOUT, self.arrivals.recv()).await.ok()?
    }

    fn parse(&mut self, (at, body): (Instant, Vec<u8>)) -> Result<()> {
        let results: Results = serde_json::from_slice(&body)
            .with_context(|| format!("queryd sent {}", String::from_utf8_lossy(&body)))?;
        let (customer, json): (usize, _) = (results.name.parse()?, results.documents.get());
        ensure!(customer < self.received.len(), "a reply for the unknown customer {customer}");
        let orders = serde_json::from_str(json)?;
        self.received[customer].push(Received { at, orders, json_bytes: json.len() });
        Ok(())
    }
}
