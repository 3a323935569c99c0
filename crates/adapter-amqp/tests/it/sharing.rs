//! Many publishers of one config, which share connections.

use std::time::Duration;

use dispatcher_adapter_amqp::{AmqpConfig, AmqpPublisher};
use dispatcher_config::{Layers, PublisherConfig, Target};
use dispatcher_core::{FaultClass, Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{
    Proxy, Rabbit, Scratch, check_publisher, eventually, in_time, outcomes_of, unique,
};
use serde_json::json;
use tokio::{task::JoinSet, time::timeout};

use crate::fixture::*;

/// The first publishers to connect keep a connection each.
const OWN: u64 = 15;
const MOST_PUBLISHING: usize = 200;
/// The own connections, the monitor, and those that verify exchanges.
const MOST_WHEN_IDLE: u64 = OWN + 1 + 8;

/// A pool in which every further publisher shares.
struct Fleet {
    config: AmqpConfig,
    broker: (&'static str, String),
    first: Vec<AmqpPublisher>,
}

impl Fleet {
    async fn via(rabbit: &Rabbit, proxy: &Proxy) -> Self {
        Self::new(("rabbitmq.uri", rabbit.uri_via(proxy))).await
    }

    async fn new(broker: (&'static str, String)) -> Self {
        let config = read(&broker, &[("feed.exchange", "amq.fanout")], None);
        let mut fleet = Self { config, broker, first: Vec::new() };
        for _ in 0..OWN {
            fleet.first.push(connected(fleet.publisher("amq.fanout")).await);
        }
        fleet
    }

    fn publisher(&self, exchange: &str) -> AmqpPublisher {
        let config = read(&self.broker, &[("feed.exchange", exchange)], Some(&self.config.clone()));
        config.build("test", &Target::Feed).unwrap()
    }

    async fn connect(&self, count: usize, exchange: &str) -> Vec<AmqpPublisher> {
        each((0..count).map(|_| self.publisher(exchange)), connected).await
    }
}

fn read(
    broker: &(&str, String),
    keys: &[(&str, &str)],
    earlier: Option<&AmqpConfig>,
) -> AmqpConfig {
    let keys = keys.iter().map(|(key, value)| (*key, (*value).to_owned()));
    let values: Vec<_> = keys.chain([broker.clone()]).collect();
    let config = AmqpConfig::declare(Layers::default()).values("test", &values).unwrap().finish();
    AmqpConfig::read(&config.section("feed"), earlier).unwrap()
}

/// Runs `step` for all items at once.
async fn each<T, F>(items: impl IntoIterator<Item = T>, step: impl Fn(T) -> F) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    items.into_iter().map(step).collect::<JoinSet<_>>().join_all().await
}

async fn ids(rabbit: &Rabbit, queue: &str) -> Vec<String> {
    let arrived = rabbit.client().await.drain(queue).await;
    arrived.iter().map(|message| message.id().to_owned()).collect()
}

fn numbers(count: u64) -> Vec<String> {
    (0..count).map(|n| n.to_string()).collect()
}

#[tokio::test]
async fn a_few_publishers_keep_their_own_connections_however_many_are_only_built() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    proxy.record();
    let mut fleet = Fleet::via(rabbit, &proxy).await;
    let _unused: Vec<_> = (0..100).map(|_| fleet.publisher("unused")).collect();
    fleet.first.pop().unwrap().close().await;
    fleet.first.pop();
    let _others = fleet.connect(2, "amq.fanout").await;

    assert_eq!(proxy.counts().accepted, OWN + 2);
    assert!(proxy.has_carried("dispatcherd test") && !proxy.has_carried("(shared)"));
}

#[tokio::test]
async fn a_publisher_that_shares_keeps_the_contract() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    proxy.record();
    let (fleet, consumer) = (Fleet::via(rabbit, &proxy).await, rabbit.consume(&queue));
    let received = async || consumer.received().into_iter().map(|it| it.body).collect();
    check_publisher(fleet.publisher(&exchange), received).await;
    assert!(proxy.has_carried("dispatcherd (shared)"));
}

#[tokio::test]
async fn a_thousand_idle_publishers_use_few_connections_and_all_notice_a_lost_broker() {
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let fleet = Fleet::via(rabbit, &proxy).await;
    let typed = (0..1000).map(|_| fleet.publisher(&exchange).exchange_type("headers"));
    let all = each(typed, connected).await;
    assert!(proxy.counts().accepted <= MOST_WHEN_IDLE, "{:?}", proxy.counts());

    proxy.refuse();
    proxy.cut();
    let started = std::time::Instant::now();
    let mut all = each(all, async |mut publisher| {
        assert_says(&failure(&mut publisher).await, "lost");
        assert_eq!(publisher.connect().await.unwrap_err().class(), FaultClass::Transient);
        publisher
    })
    .await;
    let most_attempts = 1 + started.elapsed().as_millis() as u64 / 500;
    assert!((1..=most_attempts).contains(&proxy.counts().refused), "{:?}", proxy.counts());

    proxy.heal();
    let before = proxy.counts().accepted;
    eventually("a connection", async || all[0].connect().await).await;
    let mut all = each(all, connected).await;
    for (n, publisher) in all.iter_mut().enumerate() {
        assert_eq!(outcome(publisher, &message(n)).await, Outcome::Confirmed);
    }
    assert!(proxy.counts().accepted - before <= MOST_WHEN_IDLE - OWN, "{:?}", proxy.counts());
    assert_eq!(rabbit.client().await.count(&queue).await, 1000);

    drop(fleet.first);
    each(all, async |mut publisher| publisher.close().await).await;
    eventually("every connection to end", async || proxy.counts().open == 0).await;
}

/// Each missing exchange ends a connection, so this takes more of them than the pool's limit.
#[tokio::test]
async fn each_publishers_exchange_is_declared_and_verified() {
    let rabbit = Rabbit::shared().await;
    let (proxy, client) = (rabbit.proxy(), rabbit.client().await);
    let fleet = Fleet::via(rabbit, &proxy).await;
    let names: Vec<_> = (0..1000).map(|_| unique("tenant")).collect();
    let publishers = || names.iter().map(|name| fleet.publisher(name).route_by_key());
    let _created = each(publishers(), connected).await;
    let before = proxy.counts().accepted;
    assert!(before > 256);

    let _verified = each(publishers(), connected).await;
    assert!(proxy.counts().accepted - before <= 8, "{:?}", proxy.counts());
    let unfit = refusal(fleet.publisher(&names[0]).exchange_type("fanout")).await;
    assert_eq!(unfit.class(), FaultClass::Fatal);
    assert_says(&unfit, "has the type topic");
    for name in &names {
        client.delete_exchange(name).await;
    }
}

#[tokio::test]
async fn busy_publishers_keep_their_order_and_their_outcomes_and_spare_connections_close() {
    const COUNT: u64 = 60;
    let rabbit = Rabbit::shared().await;
    let (proxy, (exchange, queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let fleet = Fleet::via(rabbit, &proxy).await;
    let all = fleet.connect(40, &exchange).await;

    let _idle = each((0u64..).zip(all), async |(feed, mut publisher)| {
        for first in (0..COUNT).step_by(3) {
            let tags = [0, 1, 2].map(|n| Tag(feed * COUNT + first + n));
            for tag in tags {
                publisher.publish(tag, &message(tag.0)).await.unwrap();
            }
            assert_eq!(outcomes_of(&mut publisher, 3).await, tags.map(|t| (t, Outcome::Confirmed)));
            // Lets another publisher take the connection.
            tokio::time::sleep(Duration::from_millis(feed % 5)).await;
        }
        publisher
    })
    .await;

    let mut arrived: Vec<u64> =
        ids(rabbit, &queue).await.iter().map(|id| id.parse().unwrap()).collect();
    // A stable sort, which keeps the order within each feed.
    arrived.sort_by_key(|n| n / COUNT);
    assert_eq!(arrived, Vec::from_iter(0..40 * COUNT));
    assert!(proxy.counts().accepted > OWN + 2);
    eventually("one spare and the monitor", async || proxy.counts().open == OWN + 2).await;
}

#[tokio::test]
async fn one_feeds_trouble_does_not_reach_another() {
    let rabbit = configured().await;
    let client = rabbit.client().await;
    rabbit.add_user("tenants", "tenants", "/", [".*", "^commits", ".*"]).await;
    let uri = format!("amqp://tenants:tenants@{}", rabbit.address());
    let fleet = Fleet::new(("rabbitmq.uri", uri)).await;
    let (exchange, queue) = tapped(rabbit).await;
    let mut healthy = connected(fleet.publisher(&exchange)).await;
    let mut sent = 0;
    // The healthy feed has a message in flight while the other sends, and sends another afterwards.
    let mut beside = async |other: &mut AmqpPublisher, bad: Message| {
        healthy.publish(Tag(sent), &message(sent)).await.unwrap();
        other.publish(Tag(sent), &bad).await.unwrap();
        assert_eq!(outcomes_of(&mut healthy, 1).await, [(Tag(sent), Outcome::Confirmed)]);
        assert_eq!(outcome(&mut healthy, &message(sent + 1)).await, Outcome::Confirmed);
        sent += 2;
    };

    let (full, full_queue) = (unique("commits"), unique("full"));
    client.declare_exchange(&full, "fanout").await;
    let mut other = connected(fleet.publisher(&full)).await;
    beside(&mut other, message("unroutable")).await;
    assert_eq!(outcomes_of(&mut other, 1).await[0].1, Outcome::Unroutable);

    let arguments = json!({"x-max-length": 0, "x-overflow": "reject-publish"});
    client.declare_queue_with(&full_queue, arguments).await;
    client.bind(&full_queue, &full, "").await;
    beside(&mut other, message("refused")).await;
    assert_eq!(outcomes_of(&mut other, 1).await[0].1, Outcome::Refused);

    let large = Message::new("large", vec![0; MAX_MESSAGE_SIZE + 1]);
    beside(&mut other, large.clone()).await;
    assert_says(&failure(&mut other).await, "406");
    let mut other = connected(other).await;
    assert_eq!(other.publish(Tag(0), &large).await.unwrap_err().class(), FaultClass::Poison);

    client.delete_exchange(&full).await;
    beside(&mut other, message("deleted")).await;
    assert_says(&failure(&mut other).await, "404");

    let mut other = connected(fleet.publisher("amq.fanout")).await;
    beside(&mut other, message("forbidden")).await;
    assert_says(&failure(&mut other).await, "403");

    let (silent, silent_queue) = tapped(rabbit).await;
    let mut other = connected(fleet.publisher(&silent)).await;
    rabbit.suspend_queue(&silent_queue, true).await;
    beside(&mut other, message("unconfirmed")).await;
    assert!(timeout(Duration::from_millis(200), other.outcomes()).await.is_err());
    let mut other = connected(other).await;
    rabbit.suspend_queue(&silent_queue, false).await;
    beside(&mut other, message("next")).await;
    // The confirm of the message that was given up on reaches nobody.
    assert_eq!(outcomes_of(&mut other, 1).await, [(Tag(12), Outcome::Confirmed)]);

    assert_eq!(ids(rabbit, &queue).await, numbers(14));
}

#[tokio::test]
async fn at_the_limit_publishers_wait_and_a_busy_one_gives_way() {
    let rabbit = configured().await;
    let (proxy, (silent, silent_queue)) = (rabbit.proxy(), tapped(rabbit).await);
    let (exchange, queue) = tapped(rabbit).await;
    let fleet = Fleet::via(rabbit, &proxy).await;
    let mut stalled = fleet.connect(MOST_PUBLISHING - 1, &silent).await;
    rabbit.suspend_queue(&silent_queue, true).await;
    for (n, publisher) in stalled.iter_mut().enumerate() {
        publisher.publish(Tag(0), &message(n)).await.unwrap();
    }
    let mut busy = connected(fleet.publisher(&exchange)).await;
    busy.publish(Tag(0), &message(0)).await.unwrap();

    let mut waiting = connected(fleet.publisher(&tapped(rabbit).await.0)).await;
    let cancelled = timeout(Duration::from_millis(200), waiting.publish(Tag(0), &message(0))).await;
    assert!(cancelled.is_err(), "the limit is not reached: {cancelled:?}");
    assert!((200..=256).contains(&proxy.counts().open), "{:?}", proxy.counts());

    // The busy publisher collects no outcomes, so it is `publish` that gives the connection back.
    let waiting = tokio::spawn(async move { outcome(&mut waiting, &message(1)).await });
    let mut sent = 1;
    eventually("the waiting publisher's turn", async || {
        busy.publish(Tag(sent), &message(sent)).await.unwrap();
        sent += 1;
        waiting.is_finished()
    })
    .await;
    assert_eq!(waiting.await.unwrap(), Outcome::Confirmed);
    outcomes_of(&mut busy, sent as usize).await;
    assert_eq!(ids(rabbit, &queue).await, numbers(sent));

    rabbit.suspend_queue(&silent_queue, false).await;
    for publisher in &mut stalled {
        assert_eq!(outcomes_of(publisher, 1).await, [(Tag(0), Outcome::Confirmed)]);
    }
    assert_eq!(ids(rabbit, &silent_queue).await.len(), stalled.len());
}

#[tokio::test]
async fn a_connection_to_another_uri_is_not_used_before_the_exchange_is_verified_there() {
    let rabbit = configured().await;
    let (folder, (exchange, _)) = (Scratch::new("uri"), tapped(rabbit).await);
    let file = folder.write("uri", rabbit.uri());
    let fleet = Fleet::new(("rabbitmq.uri_file", file.display().to_string())).await;
    let mut holder = connected(fleet.publisher(&exchange)).await;
    let mut mover = connected(fleet.publisher(&exchange)).await;
    folder.write("uri", format!("amqp://guest:guest@{}/a%2Fb", rabbit.address()));

    holder.publish(Tag(0), &message(0)).await.unwrap();
    // Without a declare in the other vhost, the broker would close the channel.
    let moved = in_time("an outcome", outcome(&mut mover, &message(1))).await;
    assert_eq!(moved, Outcome::Unroutable);
    assert_eq!(outcomes_of(&mut holder, 1).await, [(Tag(0), Outcome::Confirmed)]);
}
