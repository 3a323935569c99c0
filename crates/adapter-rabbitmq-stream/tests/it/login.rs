//! URIs, passwords, TLS and the choice of a broker.

use dispatcher_adapter_rabbitmq_stream::{Connector, StreamPublisher};
use dispatcher_core::FaultClass;
use dispatcher_testkit::{Rabbit, Scratch, free_port, unique};

use crate::fixture::*;

#[tokio::test]
async fn a_closed_stream_port_names_the_command_that_enables_the_plug_in() {
    let closed = format!("rabbitmq-stream://127.0.0.1:{}", free_port());

    let fault = refusal(publisher(&closed, "any")).await;

    assert_eq!(fault.class(), FaultClass::Transient);
    assert_says(&fault, "rabbitmq-plugins enable rabbitmq_stream");
}

#[tokio::test]
async fn a_list_of_nodes_passes_over_those_that_are_dead() {
    let (rabbit, stream) = (Rabbit::shared().await, unique("listed"));
    let (first, second) = (rabbit.stream_proxy(), rabbit.stream_proxy());
    let dead = format!("rabbitmq-stream://127.0.0.1:{}", free_port());
    let uris = [dead, rabbit.stream_uri_via(&first), rabbit.stream_uri_via(&second)];
    let connector = Connector::from_stream_uris(uris).unwrap();
    let mut publisher = connected(StreamPublisher::new(connector, &stream)).await;
    assert_confirmed(&mut publisher, &message("before")).await;
    assert_eq!((first.counts().open, second.counts().accepted), (1, 0));

    first.refuse();
    first.cut();
    failure(&mut publisher).await;
    second.record();
    let mut publisher = connected(publisher).await;

    assert_confirmed(&mut publisher, &message("afterwards")).await;
    assert!(second.has_carried("afterwards"));
}

#[tokio::test]
async fn a_uri_file_is_read_again_for_each_connection_and_no_error_shows_the_password() {
    let (address, folder) = (configured().await.stream_address(), Scratch::new("secret"));
    let write =
        |password| folder.write("uri", format!("rabbitmq-stream://odd:{password}@{address}/a%2Fb"));
    let connector = Connector::from_stream_uri_file(write("outdated")).unwrap();
    let publisher = || StreamPublisher::new(connector.clone(), unique("rotated"));
    let fault = refusal(publisher()).await;
    assert_eq!(fault.class(), FaultClass::Transient);
    assert_says(&fault, "password");
    let all = format!("{:?} {fault:?}", publisher());
    assert!(!all.contains("outdated"), "{all}");

    write(ODD_PASSWORD);

    assert_confirmed(&mut connected(publisher()).await, &message(1)).await;
}

#[cfg(feature = "tls")]
mod tls {
    use dispatcher_adapter_rabbitmq_stream::Tls;
    use dispatcher_testkit::Authority;

    use super::*;

    fn secure(uri: &str, tls: Tls, stream: &str) -> StreamPublisher {
        StreamPublisher::new(Connector::from_stream_uris([uri]).unwrap().tls(tls).unwrap(), stream)
    }

    #[tokio::test]
    async fn a_private_ca_is_trusted_and_a_certificate_can_stand_for_the_password() {
        let (rabbit, stream) = (configured().await, unique("secure"));
        let (uri, authority) = (rabbit.stream_tls_uri(), rabbit.authority());
        let trusting = || Tls::new().ca_file(authority.ca_file());
        let writer = authority.issue("writer");
        let identified = trusting().client_certificate(writer.cert_file, writer.key_file);
        let external = uri.replace("guest:guest", "nobody") + "?auth_mechanism=EXTERNAL";

        for (uri, tls) in [(&uri, trusting()), (&external, identified)] {
            let mut publisher = connected(secure(uri, tls, &stream)).await;
            // It takes several TLS records.
            let message = dispatcher_core::Message::new("large", vec![0; FRAME_MAX / 2]);
            assert_confirmed(&mut publisher, &message).await;
        }

        assert_eq!(rabbit.read_stream(&stream).wait_for(2).await.len(), 2);
    }

    #[tokio::test]
    async fn a_wrong_ca_is_named_and_never_falls_back_to_plaintext() {
        let (rabbit, stream) = (configured().await, unique("untrusted"));
        let stranger = Authority::generate();
        let wrong_ca = Tls::new().ca_file(stranger.ca_file());

        let fault = refusal(secure(&rabbit.stream_tls_uri(), wrong_ca, &stream)).await;

        assert_says(&fault, "set the CA file");
        assert!(!rabbit.client().await.queue_exists(&stream).await);
    }
}
