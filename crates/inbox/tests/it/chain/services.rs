//! The chain's services. Each runs in a process of its own, which is the test program started again.
//!
//! No effect is idempotent: each run inserts a document with a new `_id`, so a repeat would show.

use std::process::Command;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Document, doc};
use dispatcher_bus::{
    Binding, Broker, Message, Next, Retry, Route, Subscriber, WorkerPattern, stop_signal,
};
use dispatcher_inbox::{Receipts, Transaction};
use dispatcher_outbox::{Event, Outbox};
use dispatcher_testkit::Process;
use mongodb::{Client, Database};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

/// Printed once a service takes work.
pub(super) const READY: &str = "the service is ready";
/// Printed with an id, once an order is committed or a message is about to be acked.
pub(super) const DONE: &str = "done with ";

/// The test's name, by which it starts itself as a service.
const TEST: &str = "chain::each_effect_happens_once_although_every_process_is_killed";
const VARIABLE: &str = "CHAIN_SERVICE";
/// Keeps each transaction open for a while, so that most kills fall inside one.
const WORK: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Service {
    pub(super) role: Role,
    pub(super) mongodb_uri: String,
    pub(super) database: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Role {
    /// Inserts into `orders` and emits `order.placed`, until it is killed.
    Shop,
    /// Inserts into `invoices` and emits `invoice.created`, for each `order.placed`.
    Billing(Input),
    /// Inserts into `letters`, for each `invoice.created`.
    Mail(Input),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Input {
    pub(super) rabbitmq_uri: String,
    pub(super) exchange: String,
    pub(super) queue: String,
}

/// The payload of both events, and the content of each effect.
#[derive(Serialize, Deserialize)]
struct Order {
    order: String,
    customer: String,
}

impl Service {
    /// The service that this process was started as, if any.
    pub(super) fn of_this_process() -> Option<Self> {
        std::env::var(VARIABLE).ok().map(|json| serde_json::from_str(&json).unwrap())
    }

    /// Starts the calling test again as this service. MongoDB knows the process as `app_name`.
    pub(super) fn spawn(&self, app_name: &str) -> Process {
        let mongodb_uri = format!("{}&appName={app_name}", self.mongodb_uri);
        let service = serde_json::to_string(&Self { mongodb_uri, ..self.clone() }).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        Process::spawn(command.args([TEST, "--exact", "--nocapture"]).env(VARIABLE, service))
    }

    pub(super) async fn run(self) {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let client = Client::with_uri_str(&self.mongodb_uri).await.unwrap();
        let database = client.database(&self.database);
        match self.role {
            Role::Shop => shop(&database).await,
            Role::Billing(input) => subscribe(&database, input, billing(&database)).await,
            Role::Mail(input) => subscribe(&database, input, mail()).await,
        }
    }
}

async fn shop(database: &Database) {
    let (orders, outbox) = (database.collection::<Order>("orders"), Outbox::new(database));
    let mut session = database.client().start_session().await.unwrap();
    println!("{READY}");
    for customer in (0..10).cycle() {
        let order = Order { order: ObjectId::new().to_hex(), customer: format!("c{customer}") };
        let place = async |session: &mut mongodb::ClientSession| {
            orders.insert_one(&order).session(&mut *session).await?;
            let event = Event::new("order", &order.customer, "order.placed", &order);
            outbox.emit(session, event).await?;
            sleep(WORK).await;
            Ok(())
        };
        session.start_transaction().and_run2(place).await.unwrap();
        println!("{DONE}{}", order.order);
    }
}

fn billing(database: &Database) -> Subscriber {
    let outbox = Outbox::new(database);
    Subscriber::new().on("order.placed", async move |order: Order, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        let invoices = transaction.collection::<Order>("invoices");
        invoices.insert_one(&order).session(transaction.session()).await?;
        let event = Event::new("invoice", &order.customer, "invoice.created", &order);
        outbox.emit(transaction.session(), event).await?;
        sleep(WORK).await;
        Ok(())
    })
}

fn mail() -> Subscriber {
    Subscriber::new().on("invoice.created", async |order: Order, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        let letters = transaction.collection::<Document>("letters");
        letters.insert_one(doc! { "order": order.order }).session(transaction.session()).await?;
        sleep(WORK).await;
        Ok(())
    })
}

/// Runs the handlers behind the inbox, until SIGTERM.
async fn subscribe(database: &Database, input: Input, handlers: Subscriber) {
    let receipts = Receipts::new(database.client().clone(), database.name(), "receipts");
    receipts.ensure_indexes().await.unwrap();
    let broker = Broker::connect(&input.rabbitmq_uri, "chain", database.name()).await.unwrap();
    let stop = stop_signal().unwrap();
    // It is outside the inbox, so it also reports the repeats that reach no handler.
    let report = async |message: Message, next: Next| {
        let id = message.id().unwrap().to_owned();
        next.run(message).await.inspect(|()| println!("{DONE}{id}"))
    };
    let subscriber = handlers
        .pattern(WorkerPattern::new().queue(&input.queue))
        .bind(Route::exchange(&input.exchange), Binding::all())
        .middleware(report)
        .middleware(receipts.middleware("chain").unwrap())
        .retry(Retry::forever().backoff(Duration::from_millis(200), Duration::from_millis(200)))
        .concurrency(8);
    subscriber.start(&broker).await.unwrap();
    println!("{READY}");
    stop.await;
    broker.shutdown().await;
    receipts.wait_for_transactions().await;
}
