//! A broker with users and TLS, and the steps that most tests take.

use std::num::NonZeroU16;

use dispatcher_adapter_rabbitmq_stream::{Connector, StreamPublisher};
use dispatcher_core::{Fault, Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Amqp, Rabbit, RabbitOptions, Scratch, in_time, outcomes_of};
use serde_json::json;
use tokio::sync::OnceCell;

pub(crate) const FRAME_MAX: usize = 100_000;
/// `p@ss:/#%+ w`, percent-encoded.
pub(crate) const ODD_PASSWORD: &str = "p%40ss%3A%2F%23%25+%20w";

/// Started once, since every start and every `rabbitmqctl` takes seconds.
pub(crate) async fn configured() -> &'static Rabbit {
    static BROKER: OnceCell<Rabbit> = OnceCell::const_new();
    let start = async || {
        let user = |name, password| json!({"name": name, "password": password, "tags": []});
        let may = |user, vhost, [configure, write, read]: [&str; 3]| json!({"user": user, "vhost": vhost, "configure": configure, "write": write, "read": read});
        let definitions = json!({
            "vhosts": [{"name": "/"}, {"name": "a/b"}],
            "users": [
                user("guest", "guest"),
                user("odd", "p@ss:/#%+ w"),
                user("writer", "writer"),
                user("reader", "reader"),
            ],
            "permissions": [
                may("guest", "/", [".*"; 3]),
                may("odd", "a/b", [".*"; 3]),
                may("writer", "/", ["^$", ".*", ".*"]),
                may("reader", "/", ["^$", "^$", ".*"]),
            ],
        });
        let folder = Scratch::new("definitions");
        let file = folder.write("definitions.json", definitions.to_string());
        let options = RabbitOptions::new()
            .streams()
            .tls()
            .plugin("rabbitmq_auth_mechanism_ssl")
            .config("auth_mechanisms.1 = PLAIN")
            .config("auth_mechanisms.2 = EXTERNAL")
            .config("ssl_cert_login_from = common_name")
            .config(format!("stream.frame_max = {FRAME_MAX}"))
            .config(format!("load_definitions = {}", file.display()));
        Rabbit::start(options).await
    };
    BROKER.get_or_init(start).await
}

pub(crate) fn publisher(uri: &str, stream: &str) -> StreamPublisher {
    StreamPublisher::new(Connector::from_stream_uris([uri]).unwrap(), stream)
}

pub(crate) fn partitioned(uri: &str, stream: &str, partitions: u16) -> StreamPublisher {
    publisher(uri, stream).partitions(NonZeroU16::new(partitions).unwrap())
}

pub(crate) async fn connected(mut publisher: StreamPublisher) -> StreamPublisher {
    in_time("connect", publisher.connect()).await.unwrap();
    publisher
}

pub(crate) async fn refusal(mut publisher: StreamPublisher) -> Fault {
    in_time("connect", publisher.connect()).await.unwrap_err()
}

/// A message whose body is its id.
pub(crate) fn message(id: impl ToString) -> Message {
    Message::new(id.to_string(), id.to_string())
}

pub(crate) async fn assert_confirmed(publisher: &mut impl Publisher, message: &Message) {
    publisher.publish(Tag(0), message).await.unwrap();
    assert_eq!(outcomes_of(publisher, 1).await, [(Tag(0), Outcome::Confirmed)]);
}

/// Waits for the link to fail, passing over the outcomes before that.
pub(crate) async fn failure(publisher: &mut StreamPublisher) -> Fault {
    loop {
        if let Err(fault) = in_time("the link to fail", publisher.outcomes()).await {
            return fault;
        }
    }
}

pub(crate) async fn declare_stream(amqp: &Amqp, name: &str) {
    amqp.declare_queue_with(name, json!({ "x-queue-type": "stream" })).await;
}

#[track_caller]
pub(crate) fn assert_says(fault: &Fault, words: &str) {
    assert!(format!("{fault:#}").contains(words), "no {words:?} in: {fault:#}");
}
