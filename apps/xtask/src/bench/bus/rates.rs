//! Publishes and deliveries per second.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use amqprs::channel::{BasicAckArguments, BasicConsumeArguments, BasicQosArguments};
use anyhow::{Context, Result, ensure};
use dispatcher_bus::{Broker, Retry, Route, Subscriber};
use dispatcher_testkit::{Amqp, Delivery, Rabbit, Signal, eventually, in_time, magicbus, unique};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;

use super::workload::{IN_FLIGHT, Order, on_one_thread};
use crate::bench::{Args, Table, dispatcher::baseline, grouped, median};

pub(super) async fn publish(args: &Args) -> Result<()> {
    let (stand, count) = (Stand::new().await?, args.size(60_000, 2_000));
    let mut rates = [const { Vec::new() }; 3];
    for _ in 0..args.runs() {
        for (contender, rates) in rates.iter_mut().enumerate() {
            rates.push(match contender {
                0 => stand.publish_bare(count).await?,
                1 => stand.clone().publish_with_bus(count).await?,
                _ => stand.publish_with_magicbus(count).await?,
            });
            stand.empty(count).await?;
        }
    }
    let names = ["bare amqprs, confirmed", "the bus, confirmed", "magicbus, unconfirmed"];
    print(format!("Publishing {} messages", grouped(count as f64)), names, rates);
    stand.remove().await;
    Ok(())
}

pub(super) async fn consume(args: &Args) -> Result<()> {
    let (stand, count) = (Stand::new().await?, args.size(60_000, 2_000));
    let mut rates = [const { Vec::new() }; 4];
    for _ in 0..args.runs() {
        for (contender, rates) in rates.iter_mut().enumerate() {
            // By default magicbus acks twice a second, which caps it at two prefetches a second.
            let count = if contender == 3 { args.size(5_000, 1_500) } else { count };
            stand.publish_bare(count).await?;
            rates.push(match contender {
                0 => stand.clone().consume_bare(count).await?,
                1 => stand.clone().consume_with_bus(count).await?,
                _ => stand.consume_with_magicbus(count, contender == 2).await?,
            });
            let amqp = Amqp::connect(&stand.uri).await;
            eventually("no consumer", async || amqp.consumers(&stand.queue).await == 0).await;
            ensure!(amqp.count(&stand.queue).await == 0, "some deliveries were not acked");
        }
    }
    let names = ["bare amqprs", "the bus", "magicbus, noBatch", "magicbus, default (a short run)"];
    print(format!("Acking a backlog of {} messages", grouped(count as f64)), names, rates);
    stand.remove().await;
    Ok(())
}

fn print<const N: usize>(title: String, names: [&str; N], rates: [Vec<f64>; N]) {
    let mut table = Table::new(title, &["Client", "Per second", "Of bare amqprs"]);
    let rates = rates.map(median);
    for (name, rate) in names.into_iter().zip(rates) {
        table.row([name.to_owned(), grouped(rate), format!("{:.2}", rate / rates[0])]);
    }
    table.print();
}

/// The default routes of one application, bound, and a message as the bus sends it.
#[derive(Clone)]
struct Stand {
    uri: String,
    domain: String,
    queue: String,
    message: Delivery,
}

impl Stand {
    async fn new() -> Result<Self> {
        let (uri, domain) = (Rabbit::shared().await.uri(), unique("bench"));
        let (broker, queue) =
            (Broker::connect(&uri, &domain, "app").await?, format!("{domain}.app.subscribe"));
        let publisher = broker.publisher().await?;
        broker.binder().bind(publisher.route(), &Route::subscriber(&domain, "app"), "#").await?;
        publisher.publish("order", &Order::sample()).await?;
        broker.shutdown().await;
        let message = Amqp::connect(&uri).await.next(&queue).await;
        Ok(Self { uri, domain, queue, message })
    }

    async fn publish_bare(&self, count: usize) -> Result<f64> {
        Ok(baseline::bare(self.uri.clone(), self.message.clone(), count).await?.per_second)
    }

    async fn publish_with_bus(self, count: usize) -> Result<f64> {
        on_one_thread(async move || {
            let broker = Broker::connect(&self.uri, &self.domain, "app").await?;
            let (publisher, order) = (broker.publisher().await?, Order::sample());
            // The first publish declares, which is setup, as it is for the others.
            publisher.publish("order", &order).await?;
            let (started, count) = (Instant::now(), count - 1);
            let calls = stream::iter(0..count).map(|_| publisher.publish("order", &order));
            calls.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
            let rate = rate(count, started);
            broker.shutdown().await;
            Ok(rate)
        })
        .await
    }

    /// Its publishes resolve before the broker has them, so the clock runs until the queue does.
    async fn publish_with_magicbus(&self, count: usize) -> Result<f64> {
        let script = format!(
            "const publisher = magicbus.createPublisher(broker)
            const order = {}
            await publisher.publish('order', order)
            process.on('SIGUSR2', async () => {{
              for (let n = 1; n < {count}; n++) await publisher.publish('order', order)
            }})",
            self.message.text()
        );
        let peer = magicbus(&self.uri, &self.domain, "app", &script).await;
        let (amqp, started) = (Amqp::connect(&self.uri).await, Instant::now());
        peer.signal(Signal::SIGUSR2);
        eventually("every message", async || amqp.count(&self.queue).await as usize == count).await;
        Ok(rate(count, started))
    }

    async fn consume_bare(self, count: usize) -> Result<f64> {
        on_one_thread(async move || {
            let amqp = Amqp::connect(&self.uri).await;
            let (channel, prefetch) = (amqp.channel(), BasicQosArguments::new(0, 500, false));
            channel.basic_qos(prefetch.clone()).await?;
            let started = Instant::now();
            let consume = BasicConsumeArguments::new(&self.queue, "");
            let (_, mut messages) = channel.basic_consume_rx(consume).await?;
            for _ in 0..count {
                let deliver = messages.recv().await.and_then(|message| message.deliver);
                let tag = deliver.context("the consumer was cancelled")?.delivery_tag();
                channel.basic_ack(BasicAckArguments::new(tag, false)).await?;
            }
            // The answer comes after the broker has read every ack.
            channel.basic_qos(prefetch).await?;
            let rate = rate(count, started);
            channel.clone().close().await?;
            Ok(rate)
        })
        .await
    }

    async fn consume_with_bus(self, count: usize) -> Result<f64> {
        on_one_thread(async move || {
            let broker = Broker::connect(&self.uri, &self.domain, "app").await?;
            let progress = Arc::new((AtomicUsize::new(0), Notify::new()));
            let shared = progress.clone();
            let subscriber = Subscriber::new().on("order", async move |_: Order, _| {
                if shared.0.fetch_add(1, Relaxed) + 1 == count {
                    shared.1.notify_one();
                }
                Ok(())
            });
            // With no retry queues to declare, connecting is a small part of the time.
            let started = Instant::now();
            let subscription = subscriber.retry(Retry::never()).start(&broker).await?;
            in_time("every delivery", progress.1.notified()).await;
            subscription.stop().await;
            let rate = rate(count, started);
            broker.shutdown().await;
            Ok(rate)
        })
        .await
    }

    /// From its first delivery to its last handler, and so without its last acks.
    async fn consume_with_magicbus(&self, count: usize, no_batch: bool) -> Result<f64> {
        let script = format!(
            "const subscriber = magicbus.createSubscriber(broker)
            let handled = 0, started
            await new Promise((resolve) => {{
              subscriber.on('order', () => {{
                started ??= performance.now()
                if (++handled === {count}) resolve(print((performance.now() - started) / 1000))
              }})
              subscriber.startSubscription({{ noBatch: {no_batch} }})
            }})
            await new Promise((resolve) => setTimeout(resolve, 1200))"
        );
        let peer = magicbus(&self.uri, &self.domain, "app", &script).await;
        Ok(count as f64 / peer.stdout().trim().parse::<f64>()?)
    }

    async fn empty(&self, expected: usize) -> Result<()> {
        let broker = Broker::connect(&self.uri, &self.domain, "app").await?;
        let purged = broker.purge(&Route::queue(&self.queue)).await?;
        ensure!(purged as usize == expected, "the queue held {purged} of {expected} messages");
        Ok(())
    }

    async fn remove(&self) {
        Amqp::connect(&self.uri).await.delete_queue(&self.queue).await;
    }
}

fn rate(count: usize, started: Instant) -> f64 {
    count as f64 / started.elapsed().as_secs_f64()
}
