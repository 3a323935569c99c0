//! TLS with a private CA.

use std::time::Duration;

use dispatcher_adapter_amqp::{AmqpPublisher, Connector, Tls};
use dispatcher_core::{Message, Outcome, Publisher, Tag};
use dispatcher_testkit::{Authority, Proxy, Rabbit, RabbitOptions, Scratch, outcomes_of};

use crate::fixture::*;

fn trusting(rabbit: &Rabbit) -> Tls {
    Tls::new().ca_file(rabbit.authority().ca_file())
}

fn secure(uri: &str, tls: Tls, exchange: &str) -> AmqpPublisher {
    AmqpPublisher::new(Connector::from_uri(uri).unwrap().tls(tls).unwrap(), exchange)
}

fn tls_address(rabbit: &Rabbit) -> String {
    rabbit.tls_uri().split(['@', '/']).nth(3).unwrap().replace("localhost", "127.0.0.1")
}

#[tokio::test]
async fn a_private_ca_is_trusted_and_a_certificate_can_stand_for_the_password() {
    let rabbit = configured().await;
    let (exchange, _) = tapped(rabbit).await;
    let writer = rabbit.authority().issue("writer");
    let identified =
        trusting(rabbit).client_certificate(&writer.combined_file, &writer.combined_file);
    let external = format!("amqps://nobody@{}?auth_mechanism=EXTERNAL", tls_address(rabbit));
    let old = rabbit.authority().issue_version_1("writer");
    let version_1 = trusting(rabbit).client_certificate(old.cert_file, old.key_file);
    let files =
        format!("certfile={}&keyfile={}", writer.cert_file.display(), writer.key_file.display());
    for (uri, tls) in [
        (rabbit.tls_uri(), trusting(rabbit)),
        (external.clone(), identified),
        (external.clone(), version_1),
        (format!("{external}&auth_mechanism=plain&{files}"), trusting(rabbit)),
    ] {
        let mut publisher = connected(secure(&uri, tls, &exchange).declare(false)).await;
        assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
    }
}

#[tokio::test]
async fn a_broker_that_requires_a_certificate_gets_it_or_says_so() {
    let rabbit = Rabbit::start(RabbitOptions::new().client_certificates()).await;
    let (exchange, _) = tapped(&rabbit).await;
    let fault = refusal(secure(&rabbit.tls_uri(), trusting(&rabbit), &exchange)).await;
    assert_says(&fault, "client certificate");

    let client = rabbit.authority().issue("client");
    let tls = trusting(&rabbit).client_certificate(client.cert_file, client.key_file);
    let mut publisher = connected(secure(&rabbit.tls_uri(), tls, &exchange)).await;
    assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
}

#[tokio::test]
async fn a_wrong_ca_or_port_is_named_and_never_falls_back_to_plaintext() {
    let rabbit = configured().await;
    let stranger = Authority::generate();
    let wrong_ca = secure(&rabbit.tls_uri(), Tls::new().ca_file(stranger.ca_file()), "any");
    assert_says(&refusal(wrong_ca).await, "set the CA file");

    let plain_port = secure(&format!("amqps://{}", rabbit.address()), trusting(rabbit), "any");
    assert_says(&refusal(plain_port).await, "the broker's TLS port");

    let tls_port = publisher(&format!("amqp://{}", tls_address(rabbit)), "any");
    assert_says(&refusal(tls_port).await, "use amqps://");

    let plaintext = Connector::from_uri(&rabbit.uri()).unwrap().tls(trusting(rabbit));
    assert!(plaintext.unwrap_err().message().contains("plaintext"));
}

#[test]
fn an_unusable_file_is_named_before_any_connection() {
    let (authority, folder) = (Authority::generate(), Scratch::new("pem"));
    let (one, other) = (authority.issue("one"), authority.issue("other"));
    let (junk, trusted) =
        (folder.write("junk.pem", "junk"), Tls::new().ca_file(authority.ca_file()));
    for (tls, file) in [
        (Tls::new().ca_file(folder.path().join("missing.pem")), "missing.pem".as_ref()),
        (Tls::new().ca_file(&junk), &*junk),
        (trusted.clone().client_certificate(&one.cert_file, &junk), &junk),
        (trusted.client_certificate(&one.cert_file, &other.key_file), &other.key_file),
    ] {
        let error = Connector::from_uri("amqps://localhost").unwrap().tls(tls).unwrap_err();
        assert!(error.message().contains(file.to_str().unwrap()), "{error}");
    }
}

/// No heartbeat comes within the test's time limit, so only the link's own flush can send the tail.
#[tokio::test]
async fn the_last_frames_behind_a_full_socket_are_flushed() {
    let rabbit = configured().await;
    let (proxy, (exchange, queue)) = (Proxy::start(tls_address(rabbit)), tapped(rabbit).await);
    let connector = Connector::from_uri(&format!("amqps://{}", proxy.address())).unwrap();
    let connector = connector.heartbeat(Duration::from_secs(3600)).tls(trusting(rabbit)).unwrap();
    let mut publisher = connected(AmqpPublisher::new(connector, exchange)).await;

    for round in 0..3 {
        for n in round * 24..(round + 1) * 24 {
            let message = Message::new(n.to_string(), vec![0; MAX_MESSAGE_SIZE]);
            publisher.publish(Tag(n), &message).await.unwrap();
        }
        let outcomes = outcomes_of(&mut publisher, 24).await;
        assert!(outcomes.iter().all(|(_, outcome)| *outcome == Outcome::Confirmed));
    }
    assert_eq!(rabbit.client().await.count(&queue).await, 72);
}
