//! The middleware on a RabbitMQ stream, where it saves each offset with the effect.

use std::process::Command;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_bus::{
    Broker, ErrorKind, Failure, Message, Middleware, Next, Publisher, Retry, Start, Stream,
    Subscriber,
};
use dispatcher_inbox::{Receipts, Transaction};
use dispatcher_testkit::{Amqp, Mongo, Process, Rabbit, eventually, unique};
use mongodb::Collection;
use serde_json::json;

use crate::fixture::Inbox;

/// A test starts its own program again, with this set to make it the consumer.
const SETTINGS: &str = "INBOX_TEST_STREAM_CONSUMER";
const CRASH: i32 = 70;

struct Service {
    inbox: Inbox,
    broker: Broker,
    publisher: Publisher,
    amqp: Amqp,
    stream: String,
}

impl Service {
    async fn with(numbers: impl IntoIterator<Item = i32>) -> Self {
        let (rabbit, stream) = (Rabbit::shared().await, unique("stream"));
        let broker = Broker::connect(&rabbit.uri(), &stream, "app").await.unwrap();
        let (publisher, amqp) = (broker.publisher().await.unwrap(), rabbit.client().await);
        let service = Self { inbox: Inbox::new().await, broker, publisher, amqp, stream };
        service.inbox.database.create_collection("lists").await.unwrap();
        service.declare().await;
        service.publish(numbers).await;
        service
    }

    async fn declare(&self) {
        self.amqp.declare_queue_with(&self.stream, json!({"x-queue-type": "stream"})).await;
        self.amqp.bind(&self.stream, &format!("{}.app.publish", self.stream), "#").await;
    }

    async fn publish(&self, numbers: impl IntoIterator<Item = i32>) {
        for n in numbers {
            self.publisher.publish("n", &n).message_id(n.to_string()).await.unwrap();
        }
    }

    fn subscriber(&self) -> Subscriber {
        appending(Subscriber::new(), &self.inbox.receipts)
    }

    async fn start(&self, start: Start) -> dispatcher_bus::StreamSubscription {
        let stream = Stream::new(&self.stream).start(start);
        self.subscriber().start_stream(&self.broker, stream).await.unwrap()
    }

    async fn refusal(&self) -> dispatcher_bus::Error {
        self.subscriber().start_stream(&self.broker, self.stream.as_str()).await.unwrap_err()
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.inbox.database.collection(name)
    }

    /// The effects, once the saved offset is `offset`.
    async fn applied_at(&self, offset: u64) -> Vec<i32> {
        eventually("the offset", async || {
            let saved = self.inbox.receipts.offset("c", &self.stream).await.unwrap();
            if saved == Some(offset) { Ok(()) } else { Err(saved) }
        })
        .await;
        let list = self.collection("lists").find_one(doc! {}).await.unwrap().unwrap();
        list.get_array("all").unwrap().iter().map(|n| n.as_i32().unwrap()).collect()
    }
}

/// Appends each number to a list. A negative number then fails for good.
fn appending(subscriber: Subscriber, receipts: &Receipts) -> Subscriber {
    let soon = Duration::from_millis(10);
    let subscriber = subscriber.retry(Retry::default().backoff(soon, soon));
    let subscriber = subscriber.middleware(receipts.middleware("c").unwrap());
    subscriber.on("n", async |n: i32, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        let lists = transaction.collection::<Document>("lists");
        let append = lists.update_one(doc! { "_id": 0 }, doc! { "$push": { "all": n } });
        append.upsert(true).session(transaction.session()).await?;
        if n < 0 { Err(Failure::permanent("negative")) } else { Ok(()) }
    })
}

#[tokio::test]
async fn a_crash_between_the_effect_and_the_ack_repeats_nothing_even_without_receipts() {
    if let Ok(settings) = std::env::var(SETTINGS) {
        let [mongodb, database, rabbitmq, stream]: [String; 4] =
            serde_json::from_str(&settings).unwrap();
        let client = mongodb::Client::with_uri_str(mongodb).await.unwrap();
        let crashing = Subscriber::new().middleware(async |message: Message, next: Next| {
            next.run(message.clone()).await?;
            if message.stream_offset() == Some(2) { std::process::exit(CRASH) } else { Ok(()) }
        });
        let subscriber = appending(crashing, &Receipts::new(client, &database, "receipts"));
        let broker = Broker::connect(&rabbitmq, "crashing", "app").await.unwrap();
        subscriber.start_stream(&broker, stream).await.unwrap();
        return std::future::pending().await;
    }
    let service = Service::with(0..5).await;
    let (mongodb, rabbitmq) = (Mongo::shared().await.uri(), Rabbit::shared().await.uri());
    let settings = json!([mongodb, service.inbox.database.name(), rabbitmq, service.stream]);
    let test =
        "streams::a_crash_between_the_effect_and_the_ack_repeats_nothing_even_without_receipts";
    let mut command = Command::new(std::env::current_exe().unwrap());
    let process =
        Process::spawn(command.args(["--exact", test]).env(SETTINGS, settings.to_string()));
    assert_eq!(process.wait().await.code(), Some(CRASH));
    assert_eq!(service.applied_at(2).await, [0, 1, 2]);

    service.collection("receipts").delete_many(doc! {}).await.unwrap();
    service.start(Start::First).await;
    assert_eq!(service.applied_at(4).await, [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn a_duplicate_moves_only_the_offset_and_a_failure_moves_nothing() {
    let service = Service::with([0, 1, 0, -1, 2]).await;
    let subscription = service.start(Start::First).await;
    let halt = eventually("the halt", async || subscription.outage()).await;
    assert!(halt.to_string().contains("halted at offset 3"), "{halt}");
    assert_eq!(service.applied_at(2).await, [0, 1]);

    let stream = Stream::new(&service.stream).skip(3);
    service.subscriber().start_stream(&service.broker, stream).await.unwrap();
    assert_eq!(service.applied_at(4).await, [0, 1, 2]);
}

#[tokio::test]
async fn a_message_that_reaches_no_handler_moves_the_offset_and_gets_no_receipt() {
    let service = Service::with(0..2).await;
    let subscriber = service.subscriber().middleware(async |message: Message, next: Next| {
        if message.id() == Some("1") { Ok(()) } else { next.run(message).await }
    });
    subscriber.start_stream(&service.broker, service.stream.as_str()).await.unwrap();
    assert_eq!(service.applied_at(1).await, [0]);
    assert_eq!(service.collection("receipts").count_documents(doc! {}).await.unwrap(), 1);
}

#[tokio::test]
async fn two_instances_apply_each_message_once_and_in_order() {
    let service = Service::with([]).await;
    let instances = [service.start(Start::First).await, service.start(Start::First).await];
    service.publish(0..30).await;
    assert_eq!(service.applied_at(29).await, Vec::from_iter(0..30));
    eventually("both instances", async || service.inbox.sent("findAndModify") > 30).await;
    assert!(instances.iter().all(|instance| instance.is_consuming()));
}

#[tokio::test]
async fn an_instance_that_is_ahead_of_the_saved_offset_goes_back_to_it() {
    let service = Service::with([0, 1, 2]).await;
    // It begins with no saved offset. Another instance then saves an earlier one, and stops.
    service.start(Start::After(2)).await;
    let mut saved = fixture(&service.stream);
    let offsets = service.collection("receipts_offsets");
    offsets.insert_one(&saved).await.unwrap();
    service.publish([3]).await;
    assert_eq!(service.applied_at(3).await, [2, 3]);

    // MongoDB is restored to the state before those two effects.
    saved.remove("_id");
    offsets.replace_one(doc! {}, saved).await.unwrap();
    for name in ["receipts", "lists"] {
        service.collection(name).delete_many(doc! {}).await.unwrap();
    }
    service.publish([4]).await;
    assert_eq!(service.applied_at(4).await, [2, 3, 4]);
}

#[tokio::test]
async fn a_stream_that_was_created_again_is_refused_until_the_offset_is_forgotten() {
    let service = Service::with([0, 1]).await;
    let subscription = service.start(Start::First).await;
    service.applied_at(1).await;
    subscription.stop().await;
    service.amqp.delete_queue(&service.stream).await;
    service.declare().await;
    service.publish([1, 2, 3]).await;
    assert_eq!(service.refusal().await.kind(), ErrorKind::PositionLost);

    assert!(service.inbox.receipts.forget_offset("c", &service.stream).await.unwrap());
    service.start(Start::First).await;
    assert_eq!(service.applied_at(2).await, [0, 1, 2, 3]);
}

/// `offset-1.json` is frozen. It stands after the message with the id and the body `1`.
fn fixture(stream: &str) -> Document {
    serde_json::from_str(&include_str!("offset-1.json").replace("orders", stream)).unwrap()
}

#[tokio::test]
async fn an_offset_of_format_1_is_read_and_written_and_a_later_format_is_refused() {
    let service = Service::with(0..3).await;
    let (offsets, frozen) = (service.collection("receipts_offsets"), fixture(&service.stream));
    offsets.insert_one(&frozen).await.unwrap();
    let subscription = service.start(Start::First).await;
    assert_eq!(service.applied_at(2).await, [2]);
    subscription.stop().await;
    let shape = |it: Document| Vec::from_iter(it.into_iter().map(|(k, v)| (k, v.element_type())));
    assert_eq!(shape(offsets.find_one(doc! {}).await.unwrap().unwrap()), shape(frozen));

    offsets.update_one(doc! {}, doc! { "$set": { "format": 2 } }).await.unwrap();
    let error = service.refusal().await;
    assert!(error.to_string().contains("has format 2"), "{error}");
}

/// The snippet of docs/reference/inbox.md, which is only compiled.
#[expect(dead_code)]
async fn documented(
    subscriber: Subscriber,
    receipts: Receipts,
    broker: Broker,
) -> Result<dispatcher_bus::StreamSubscription, dispatcher_bus::BoxError> {
    let subscriber = subscriber.middleware(receipts.middleware("billing")?);
    let subscription = subscriber.start_stream(&broker, "shop.events").await?;
    Ok(subscription)
}

#[tokio::test]
async fn one_middleware_serves_one_stream_and_its_clone_another() {
    let inbox = Inbox::new().await;
    let once = inbox.receipts.middleware("c").unwrap();
    for _ in 0..2 {
        once.saved_position("orders-0").await.unwrap();
    }

    let refusal = once.saved_position("orders-1").await.unwrap_err().to_string();

    assert!(refusal.contains("its own clone"), "{refusal}");
    once.clone().saved_position("orders-1").await.unwrap();
}
