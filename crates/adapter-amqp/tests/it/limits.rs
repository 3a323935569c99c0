//! The limits on connections and on open files.

use std::{fs::File, process::Command, time::Duration};

use dispatcher_adapter_amqp::{AmqpPublisher, Connector};
use dispatcher_core::{FaultClass, Outcome};
use dispatcher_testkit::{Process, Rabbit, eventually};

use crate::fixture::*;

#[tokio::test]
async fn a_dropped_connection_counts_until_its_socket_is_closed() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let connector = Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap().max_connections(1);
    let link = connector.open("first").await.unwrap();
    proxy.hold();
    drop(link);

    let impatient = connector.clone().timeout(Duration::from_millis(300));
    assert_says(&impatient.open("second").await.unwrap_err().into(), "limit of 1 connections");
    assert_eq!((proxy.counts().accepted, proxy.counts().open), (1, 1));

    proxy.heal();
    let link = eventually("a connection", async || connector.open("second").await).await;
    // A refusal ends only the channel.
    link.find_exchange("missing").await.unwrap_err();
    drop(link);
    eventually("a connection", async || connector.open("third").await).await;
}

/// It runs itself again in a process with a low limit.
#[tokio::test]
async fn running_out_of_files_names_the_limit_and_the_fix() {
    const URI: &str = "OPEN_FILES_TEST_URI";
    const EXCHANGE: &str = "OPEN_FILES_TEST_EXCHANGE";
    if let (Ok(uri), Ok(exchange)) = (std::env::var(URI), std::env::var(EXCHANGE)) {
        let publisher = || AmqpPublisher::new(Connector::from_uri(&uri).unwrap(), &exchange);
        let files: Vec<_> = (0..64).map_while(|_| File::open("/dev/null").ok()).collect();
        let fault = refusal(publisher()).await;
        drop(files);
        assert_eq!(fault.class(), FaultClass::Transient);
        assert_eq!(fault.summary(), "the limit on open files is reached");
        assert_says(&fault, "the limit on open files is reached");
        assert_says(&fault, "ulimit -n");
        let mut publisher = connected(publisher()).await;
        return assert_eq!(outcome(&mut publisher, &message(1)).await, Outcome::Confirmed);
    }
    let rabbit = Rabbit::shared().await;
    let (exchange, queue) = tapped(rabbit).await;
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 64 && exec "$@""#, "sh"]);
    command.arg(std::env::current_exe().unwrap()).arg("running_out_of_files");
    let child = Process::spawn(command.env(URI, rabbit.uri()).env(EXCHANGE, exchange));
    assert!(child.wait().await.success(), "{}", child.output());
    assert_eq!(rabbit.client().await.count(&queue).await, 1);
}
