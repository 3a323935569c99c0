//! URIs, passwords and the choice of a broker.

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_core::{FaultClass, Outcome};
use dispatcher_testkit::{Amqp, Rabbit, Scratch, free_port, unique};

use crate::fixture::*;

#[tokio::test]
async fn each_way_to_write_a_vhost_reaches_it() {
    let rabbit = configured().await;
    let address = rabbit.address();
    let (exchange, _) = tapped(rabbit).await;
    for rest in ["", "/", "/%2f", "/%2F?flag", "?heartbeat=1&frameMax=8192"] {
        let uri = format!("amqp://{address}{rest}");
        let mut publisher = connected(publisher(&uri, &exchange)).await;
        assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed, "{uri}");
    }

    let exchange = unique("elsewhere");
    Amqp::connect(&format!("amqp://{address}/a%2Fb")).await.tap(&exchange, "fanout").await;
    let uri =
        format!("amqp://odd:{ODD_PASSWORD}@{address}/a%2Fb").replace("127.0.0.1", "localhost");
    let mut publisher = connected(publisher(&uri, &exchange)).await;
    assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
}

#[tokio::test]
async fn a_refused_login_says_what_to_check_and_hides_the_password() {
    let address = configured().await.address();
    for uri in [
        format!("amqp://odd:wrong-ss@{address}/a%2Fb"),
        format!("amqp://odd:{ODD_PASSWORD}@{address}/%2f"),
        format!("amqp://odd:{ODD_PASSWORD}@{address}/missing"),
    ] {
        let publisher = publisher(&uri, "any");
        let described = format!("{publisher:?}");
        let fault = refusal(publisher).await;
        assert_eq!(fault.class(), FaultClass::Transient);
        assert_says(&fault, "check user, password and vhost");
        let all = format!("{described} {fault:?}");
        assert!(["wrong-ss", "p@ss", "p%40ss"].iter().all(|secret| !all.contains(secret)), "{all}");
    }
}

#[tokio::test]
async fn a_uri_list_fails_over_and_stays_with_the_broker_that_answers() {
    let rabbit = Rabbit::shared().await;
    let (exchange, _) = tapped(rabbit).await;
    let (first, second) = (rabbit.proxy(), rabbit.proxy());
    let dead = format!("amqp://127.0.0.1:{}", free_port());
    let connector = Connector::from_uris([dead, rabbit.uri_via(&first), rabbit.uri_via(&second)]);
    let mut publisher = connected(AmqpPublisher::new(connector.unwrap(), exchange)).await;
    assert_eq!((first.counts().accepted, second.counts().accepted), (1, 0));

    first.refuse();
    first.cut();
    failure(&mut publisher).await;
    let mut publisher = connected(connected(publisher).await).await;
    assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
    assert_eq!((first.counts().refused, second.counts().accepted), (1, 2));

    second.refuse();
    let fault = refusal(publisher).await;
    assert_says(&fault, &first.address());
    assert_says(&fault, &second.address());
}

#[tokio::test]
async fn a_uri_file_is_read_again_for_each_connection() {
    let address = configured().await.address();
    let folder = Scratch::new("secret");
    let write = |text: String| folder.write("uri", text);
    let file = write(format!("amqp://odd:old@{address}/a%2Fb\n"));
    let connector = Connector::from_uri_file(&file).unwrap();
    let publisher = || AmqpPublisher::new(connector.clone(), unique("rotated"));
    assert_says(&refusal(publisher()).await, "check user, password and vhost");

    write(format!("\u{feff}amqp://odd:{ODD_PASSWORD}@{address}/a%2Fb\r\n\r\n"));
    connected(publisher()).await;

    // As in the middle of a rotation.
    std::fs::remove_file(&file).unwrap();
    connected(publisher()).await;
    assert!(Connector::from_uri_file(&file).unwrap_err().message().contains("cannot read"));
}
