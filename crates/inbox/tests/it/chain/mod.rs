//! Five processes in a row: a shop that writes and emits, dispatcherd, a billing service with an
//! inbox that emits, dispatcherd, and a mail service with an inbox.

mod links;
mod services;

use std::collections::BTreeMap;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, eventually};
use futures_util::TryStreamExt;
use mongodb::{Collection, Database};

use self::links::{DispatcherLink, ServiceLink};
use self::services::{Role, Service};

/// It decides the order of the kills and the pauses between them.
const SEED: u64 = 1;
/// Each round kills each process once. More rounds follow while a process was idle at all its kills.
const MIN_ROUNDS: usize = 3;
const MAX_ROUNDS: usize = 20;

#[tokio::test]
async fn each_effect_happens_once_although_every_process_is_killed() {
    if let Some(service) = Service::of_this_process() {
        return service.run().await;
    }
    // By default the server would hold a killed service's locks for a minute.
    let options = MongoOptions::new().arg("--setParameter=transactionLifetimeLimitSeconds=3");
    let (mongo, rabbit) = tokio::join!(Mongo::start(options), Rabbit::shared());
    let (mut first, mut second) =
        tokio::join!(DispatcherLink::start(&mongo, rabbit), DispatcherLink::start(&mongo, rabbit));
    let mail_database = mongo.database("mail").await;
    let orders = create(&first.feed.database, "orders").await;
    let invoices = create(&second.feed.database, "invoices").await;
    let letters = create(&mail_database, "letters").await;
    let start = |role, effects: &Collection<Document>| {
        let database = effects.namespace().db;
        ServiceLink::start(Service { role, mongodb_uri: mongo.uri(), database })
    };
    let (mut billing, mut mail) = tokio::join!(
        start(Role::Billing(first.output(rabbit)), &invoices),
        start(Role::Mail(second.output(rabbit)), &letters),
    );
    let mut shop = start(Role::Shop, &orders).await;

    let mut random = fastrand::Rng::with_seed(SEED);
    // For each process in the chain's order, how many kills have interrupted its work.
    let (mut interruptions, mut rounds) = ([0; 5], 0);
    while rounds < MIN_ROUNDS || interruptions.contains(&0) {
        assert!(rounds < MAX_ROUNDS, "a process was idle at every kill: {interruptions:?}");
        let earlier = per_order(&orders).await;
        let mut places = [0, 1, 2, 3, 4];
        random.shuffle(&mut places);
        for place in places {
            let pause = Duration::from_millis(random.u64(..300));
            let was_working = match place {
                0 => shop.interrupt(&mongo, pause).await,
                1 => first.interrupt(pause).await,
                2 => billing.interrupt(&mongo, pause).await,
                3 => second.interrupt(pause).await,
                _ => mail.interrupt(&mongo, pause).await,
            };
            interruptions[place] += usize::from(was_working);
        }
        // The bus would blame a message that stayed through five crashes, and fail it.
        wait_for_each(&earlier, &letters).await;
        rounds += 1;
    }

    shop.kill(&mongo).await;
    let placed = per_order(&orders).await;
    wait_for_each(&placed, &letters).await;
    let amqp = rabbit.client().await;
    first.drain().await;
    billing.drain(&amqp, &first.feed.queue).await;
    second.drain().await;
    mail.drain(&amqp, &second.feed.queue).await;

    let repeats = [first.repeats(), billing.repeats(), second.repeats(), mail.repeats()];
    println!(
        "{} orders; {rounds} kills of each process, of which {interruptions:?} interrupted its \
         work; {repeats:?} repeats from the first dispatcherd on",
        placed.len()
    );
    let once: BTreeMap<_, _> = placed.into_keys().map(|order| (order, 1)).collect();
    for effects in [&orders, &invoices, &letters] {
        assert_eq!(per_order(effects).await, once, "{}", effects.name());
    }
    assert!(!repeats.contains(&0), "a process saw no message twice: {repeats:?}");
    assert_eq!((first.stored().await, second.stored().await), (0, 0));
}

async fn create(database: &Database, name: &str) -> Collection<Document> {
    database.create_collection(name).await.unwrap();
    database.collection(name)
}

/// How many documents each order has in a collection.
async fn per_order(effects: &Collection<Document>) -> BTreeMap<String, i32> {
    let rows = effects.aggregate([doc! { "$sortByCount": "$order" }]).await.unwrap();
    let entry =
        |row: Document| (row.get_str("_id").unwrap().to_owned(), row.get_i32("count").unwrap());
    rows.map_ok(entry).try_collect().await.unwrap()
}

async fn wait_for_each(orders: &BTreeMap<String, i32>, effects: &Collection<Document>) {
    eventually(&format!("each order to reach {}", effects.name()), async || {
        let reached = per_order(effects).await;
        orders.keys().find(|order| !reached.contains_key(*order)).cloned().map_or(Ok(()), Err)
    })
    .await;
}
