//! A broker with users, vhosts and TLS, and the steps that most tests take.

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_core::{Fault, Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Rabbit, RabbitOptions, Scratch, in_time, outcomes_of, unique};
use serde_json::json;
use tokio::sync::OnceCell;

pub(crate) const MAX_MESSAGE_SIZE: usize = 1 << 20;
/// `p@ss:/#%+ w`, percent-encoded.
pub(crate) const ODD_PASSWORD: &str = "p%40ss%3A%2F%23%25+%20w";

/// Started once, since every start and every `rabbitmqctl` takes seconds.
pub(crate) async fn configured() -> &'static Rabbit {
    static BROKER: OnceCell<Rabbit> = OnceCell::const_new();
    let start = async || {
        let user = |name, password| json!({"name": name, "password": password, "tags": []});
        let may = |user, vhost, rest| json!({"user": user, "vhost": vhost, "configure": rest, "write": ".*", "read": rest});
        let definitions = json!({
            "vhosts": [{"name": "/"}, {"name": "a/b"}],
            "users": [user("guest", "guest"), user("odd", "p@ss:/#%+ w"), user("writer", "writer")],
            "permissions": [
                may("guest", "/", ".*"),
                may("guest", "a/b", ".*"),
                may("odd", "a/b", ".*"),
                may("writer", "/", "^$"),
            ],
        });
        let folder = Scratch::new("definitions");
        let file = folder.write("definitions.json", definitions.to_string());
        let options = RabbitOptions::new()
            .tls()
            .plugin("rabbitmq_auth_mechanism_ssl")
            .config("auth_mechanisms.1 = PLAIN")
            .config("auth_mechanisms.2 = EXTERNAL")
            .config("ssl_cert_login_from = common_name")
            .config("heartbeat = 3600")
            .config(format!("max_message_size = {MAX_MESSAGE_SIZE}"))
            .config(format!("load_definitions = {}", file.display()));
        Rabbit::start(options).await
    };
    BROKER.get_or_init(start).await
}

/// A new headers exchange, and the queue that gets all of it.
pub(crate) async fn tapped(rabbit: &Rabbit) -> (String, String) {
    let exchange = unique("commits");
    let queue = rabbit.client().await.tap(&exchange, "headers").await;
    (exchange, queue)
}

pub(crate) fn publisher(uri: &str, exchange: &str) -> AmqpPublisher {
    AmqpPublisher::new(Connector::from_uri(uri).unwrap(), exchange)
}

pub(crate) async fn connected(mut publisher: AmqpPublisher) -> AmqpPublisher {
    in_time("connect", publisher.connect()).await.unwrap();
    publisher
}

pub(crate) async fn refusal(mut publisher: AmqpPublisher) -> Fault {
    in_time("connect", publisher.connect()).await.unwrap_err()
}

pub(crate) fn message(id: impl ToString) -> Message {
    Message::new(id.to_string(), b"{}".to_vec())
}

pub(crate) async fn outcome(publisher: &mut AmqpPublisher, message: &Message) -> Outcome {
    publisher.publish(Tag(0), message).await.unwrap();
    outcomes_of(publisher, 1).await[0].1
}

/// Waits for the link to fail, passing over the outcomes before that.
pub(crate) async fn failure(publisher: &mut AmqpPublisher) -> Fault {
    loop {
        if let Err(fault) = in_time("the link to fail", publisher.outcomes()).await {
            return fault;
        }
    }
}

#[track_caller]
pub(crate) fn assert_says(fault: &Fault, words: &str) {
    assert!(format!("{fault:#}").contains(words), "no {words:?} in: {fault:#}");
}
