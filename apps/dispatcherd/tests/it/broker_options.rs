//! The options in the query of a RabbitMQ URI.

use crate::program::{run, shared_feed};

#[tokio::test]
async fn an_option_works_or_is_named_in_one_warning() {
    let (mut feed, rabbit) = shared_feed().await;
    let followed = "heartbeat=30&connection_timeout=20000&channel_max=1&channelMax=0&locale=en_US&auth_mechanism=PLAIN";
    feed.set("rabbitmq.uri", format!("{}?{followed}", rabbit.uri()));
    let ran = run(&feed, &["check"]).await;
    assert!(!ran.assert(0, &[]).stderr.contains("RabbitMQ URI"), "{ran:?}");

    let ignored = [
        ("heartbeat", "0"),
        ("connection_timeout", "infinity"),
        ("connectionTimeout", "30"),
        ("frameMax", "0x1000"),
        ("frame_max", "8192"),
        ("locale", "sv_SE"),
        ("auth_mechanism", "amqplain"),
        ("ssl", "false"),
        ("password", "s3cret"),
        ("foo", "bar"),
    ];
    let query = ignored.map(|(name, value)| format!("{name}={value}")).join("&");
    feed.set("rabbitmq.uri", vec![format!("{}?{query}", rabbit.uri()); 2]);
    let output = run(&feed, &["check"]).await.assert(0, &[]).output();
    for (name, _) in ignored {
        let warning = format!("ignoring {name} of the RabbitMQ URI");
        assert_eq!(output.matches(&warning).count(), 1, "{name}: {output}");
    }
    assert!(!output.contains("s3cret"), "{output}");
}

#[tokio::test]
async fn an_option_that_cannot_be_followed_is_refused_by_name() {
    let (mut feed, rabbit) = shared_feed().await;
    for (query, words) in [
        ("auth_mechanism=gssapi", ["auth_mechanism names a mechanism", "set it to external"]),
        ("connection_timeout=5s", ["connection_timeout is not", "milliseconds"]),
        ("heartbeat=-1", ["heartbeat is not", "seconds"]),
        ("heartbeat=5&cacertfile=ca.pem", ["cacertfile asks for TLS", "amqps://"]),
    ] {
        feed.set("rabbitmq.uri", format!("{}?{query}", rabbit.uri()));
        run(&feed, &["check"]).await.assert(2, &words);
    }
}

#[tokio::test]
async fn connection_timeout_limits_the_login() {
    let (mut feed, rabbit) = shared_feed().await;
    let proxy = rabbit.proxy();
    proxy.hold();
    feed.set("rabbitmq.uri", format!("{}?connection_timeout=1000", rabbit.uri_via(&proxy)));

    run(&feed, &["check"]).await.assert(1, &["no answer in 1s", "password", "connection_timeout"]);
}
