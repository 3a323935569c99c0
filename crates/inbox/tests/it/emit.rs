//! `Outbox::emit` in a handler's transaction.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bson::{Document, doc};
use dispatcher_bus::testing::Outcome;
use dispatcher_bus::{Binding, Broker, Message, Retry, Subscriber};
use dispatcher_inbox::{MongoLink, Receipts, Transaction};
use dispatcher_outbox::{Event, Outbox};
use dispatcher_testkit::{Mongo, Rabbit, eventually, unique};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;

use crate::fixture::{Inbox, add};

pub(crate) async fn emitted(inbox: &Inbox) -> Vec<Document> {
    let found = inbox.database.collection("outbox").find(doc! {}).await.unwrap();
    found.try_collect().await.unwrap()
}

fn event(n: i64) -> Event {
    Event::new("number", n.to_string(), "counted", &doc! { "n": n })
}

#[tokio::test]
async fn each_input_leaves_one_event_although_conflicts_repeat_the_handler() {
    const INPUTS: u32 = 100;
    let (inbox, runs) = (Inbox::new().await, Arc::new(AtomicU32::new(0)));
    let (outbox, counted_runs) = (Outbox::new(&inbox.database), runs.clone());
    let handler = async move |n: i64, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        outbox.emit(transaction.session(), event(n)).await?;
        counted_runs.fetch_add(1, Relaxed);
        // Every handler writes this document, so they conflict after they have emitted.
        Ok(add(&mut transaction, "all").await?)
    };
    let uri = Rabbit::shared().await.uri();
    let broker = Broker::connect(&uri, &unique("emit"), "app").await.unwrap();
    let publisher = broker.publisher().await.unwrap();
    let subscriber = Subscriber::new().bind(publisher.route().clone(), Binding::all());
    let subscriber = subscriber.concurrency(8).retry(Retry::never());
    let subscriber = subscriber.middleware(inbox.receipts.middleware("c").unwrap());
    subscriber.on("n", handler).start(&broker).await.unwrap();

    // The first ten arrive twice.
    let publish = |n: u32| publisher.publish("n", &n).message_id(n.to_string());
    try_join_all((0..10).chain(0..INPUTS).map(publish)).await.unwrap();
    eventually("every input", async || inbox.counted("all").await >= INPUTS as i32).await;
    broker.shutdown().await;

    let number = |it: &Document| it.get_document("payload").unwrap().get_i64("n").unwrap();
    let mut numbers: Vec<_> = emitted(&inbox).await.iter().map(number).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..INPUTS.into()));
    println!("{} runs emitted an event for {INPUTS} inputs", runs.load(Relaxed));
    assert!(runs.load(Relaxed) > INPUTS, "there was no conflict");
}

#[tokio::test]
async fn a_conflict_in_emit_itself_runs_the_handler_again_and_costs_no_attempt() {
    let (inbox, runs) = (Inbox::new().await, Arc::new(AtomicU32::new(0)));
    let outbox = Outbox::new(&inbox.database);
    inbox.database.create_collection("outbox").await.unwrap();
    let mut rival = inbox.database.client().start_session().await.unwrap();
    rival.start_transaction().await.unwrap();
    outbox.emit(&mut rival, event(0).id("same")).await.unwrap();

    let counted_runs = runs.clone();
    let handler = async move |n: i64, message: Message| {
        counted_runs.fetch_add(1, Relaxed);
        outbox.emit(Transaction::of(&message)?.session(), event(n).id("same")).await?;
        Ok(())
    };
    let subscriber = Subscriber::new().middleware(inbox.receipts.middleware("c").unwrap());
    let subscriber = subscriber.on("n", handler).offline().unwrap();
    let give_way = async {
        eventually("a second run", async || runs.load(Relaxed) > 1).await;
        rival.abort_transaction().await.unwrap();
    };
    let (outcome, ()) = tokio::join!(subscriber.deliver("n", &1), give_way);
    assert_eq!(outcome.unwrap(), Outcome::Handled { attempts: 1 });
    assert_eq!(emitted(&inbox).await[0].get_str("aggregateid").unwrap(), "1");
}

#[tokio::test]
async fn an_invalid_event_fails_its_message_at_once_and_undoes_the_handlers_writes() {
    let inbox = Inbox::new().await;
    let outbox = Outbox::new(&inbox.database);
    let handler = async move |n: i64, message: Message| {
        let mut transaction = Transaction::of(&message)?;
        outbox.emit(transaction.session(), event(n)).await?;
        outbox.emit(transaction.session(), event(n).id("")).await?;
        Ok(())
    };
    let subscriber = Subscriber::new().middleware(inbox.receipts.middleware("c").unwrap());
    let subscriber = subscriber.on("n", handler).offline().unwrap();
    let outcome = subscriber.deliver("n", &1).await.unwrap();
    let Outcome::Failed { attempts: 1, reason } = outcome else { panic!("{outcome:?}") };
    assert!(
        reason.contains("the id is empty") && reason.contains("between 1 and 255 bytes"),
        "{reason}"
    );
    assert_eq!(emitted(&inbox).await, []);
}

#[tokio::test]
async fn an_effect_can_emit_although_its_session_belongs_to_another_client() {
    let inbox = Inbox::new().await;
    let link = MongoLink::from_uri(&Mongo::shared().await.uri()).unwrap();
    let receipts = Receipts::new(link, inbox.database.name(), "receipts");
    let outbox = &Outbox::new(&inbox.database);
    for _ in 0..2 {
        let once = receipts.once("c", "id", async |mut transaction| {
            outbox.emit(transaction.session(), event(1)).await?;
            Ok(())
        });
        once.await.unwrap();
    }
    assert_eq!(emitted(&inbox).await.len(), 1);
}
