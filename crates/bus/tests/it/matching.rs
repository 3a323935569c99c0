//! Which handler runs, with no broker.

use dispatcher_bus::{
    Consumer, ErrorKind, Failure, Message, Properties, Publisher, Raw, Subscriber, Types,
    testing::Outcome,
};
use serde::de::IgnoredAny;

use crate::app::Log;

const HANDLED: Outcome = Outcome::Handled { attempts: 1 };

fn with(subscriber: Subscriber, log: &Log<u32>, types: impl Into<Types>, mark: u32) -> Subscriber {
    let log = log.clone();
    subscriber.on(types, async move |_: IgnoredAny, _| {
        log.push(mark);
        Ok(())
    })
}

#[tokio::test]
async fn the_first_registered_match_runs_and_no_other() {
    let log = Log::new();
    let subscriber = with(Subscriber::new(), &log, "a.b", 1);
    let subscriber = with(subscriber, &log, ["a.b", "c", "d"], 2);
    let subscriber = with(subscriber, &log, Types::regex("^[a-e]"), 3);
    let offline = with(subscriber, &log, Types::any(), 4).offline().unwrap();

    for name in ["a.b", "d", "aXb", "z", ""] {
        assert_eq!(offline.deliver(name, &()).await.unwrap(), HANDLED);
    }
    assert_eq!(log.all(), [1, 2, 3, 4, 4]);
}

#[test]
fn a_subscriber_that_could_not_work_is_refused() {
    let broken = with(Subscriber::new(), &Log::new(), Types::regex("("), 1);
    for (subscriber, words) in [(Subscriber::new(), "no handler"), (broken, "unclosed group")] {
        let error = subscriber.offline().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_raw_consumer_takes_any_body_and_offline_retries_take_no_time() {
    let consumer = Consumer::new(async |(): (), message: Message| match message.body() {
        b"\xff" => Ok(()),
        b"" => Err(Failure::requeue()),
        _ => Err(std::io::Error::other("down").into()),
    });
    let offline = consumer.serializer(Raw).offline().unwrap();
    let deliver = |body: &'static [u8]| offline.deliver_raw(Properties::default(), body);

    assert_eq!(deliver(b"\xff").await, HANDLED);
    assert_eq!(deliver(b"").await, Outcome::Requeued);
    assert_eq!(deliver(b"x").await, Outcome::Failed { attempts: 6, reason: "down".into() });
}

#[tokio::test]
async fn an_offline_publisher_keeps_what_a_real_one_would_send() {
    let (publisher, sent) = Publisher::builder().offline();
    publisher.publish("n", &1).header("tenant", "acme").await.unwrap();
    let long = publisher.publish(&"n".repeat(256), &2).await.unwrap_err();
    assert_eq!(long.kind(), ErrorKind::Invalid);

    let [message] = &sent.take()[..] else { panic!("not one message") };
    assert_eq!((&*message.routing_key, message.data::<u32>().unwrap()), ("n", 1));
    assert_eq!(message.properties.headers["tenant"], "acme");
    assert!(sent.take().is_empty());
}
