use bson::doc;
use dispatcher_core::Phase;
use dispatcher_query_runtime::service::{Registry, Service};
use dispatcher_query_runtime::{Client, Connector, Query, Topology};
use dispatcher_testkit::{QuerySite, Rabbit, eventually, in_time};

use crate::site;

fn service(site: &QuerySite, broker: Connector) -> (Service, Topology) {
    let database = site.database.name();
    let (mut topology, mut registry) = (Topology::default(), Registry::default());
    registry.database = database.into();
    for name in [
        &mut topology.changes_exchange,
        &mut topology.changes_queue,
        &mut topology.register_exchange,
        &mut topology.register_queue,
        &mut topology.remove_exchange,
        &mut topology.remove_queue,
        &mut topology.reply_exchange,
    ] {
        *name = site.name(name);
    }
    let service = Service::new(site.database.client().clone(), broker)
        .allow(format!("{database}.*").parse().unwrap())
        .topology(topology.clone())
        .registry(registry)
        .lease_ttl(std::time::Duration::from_secs(60));
    (service, topology)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_service_in_a_program_can_keep_its_registry_in_the_database_that_it_watches() {
    let site = site().await;
    let (database, broker) = (site.database.name(), Rabbit::shared().await.uri());
    let broker = Connector::from_uri(&broker).unwrap();
    // Creating it later would be one more change.
    site.database.create_collection("orders").await.unwrap();
    let (service, topology) = service(&site, broker.clone());
    let (handle, running) = (service.handle(), tokio::spawn(service.run()));

    let client = Client::new(broker).topology(topology);
    let mut watch = client.watch(Query::new("q", database, "orders"));
    while in_time("results", watch.next()).await.unwrap().is_err() {}
    let mut second = client.watch(Query::new("second", database, "orders"));
    in_time("results", second.next()).await.unwrap().unwrap();
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(in_time("results", watch.next()).await, Some(Ok(vec![doc! { "_id": 1 }])));

    // The second registration was a write to this database, and the feed left it out.
    eventually("the insert to be counted", async || handle.status().changes > 0).await;
    let status = handle.status();
    assert_eq!((status.changes, status.feeds[0].1.unroutable), (1, 0));
    handle.stop();
    assert_eq!(running.await.unwrap(), Ok(()));
    assert_eq!(handle.status().phase, Phase::Stopped);
}

#[tokio::test]
async fn a_service_that_is_dropped_leaves_no_connection_while_its_handle_lives() {
    let (site, rabbit) = (site().await, Rabbit::shared().await);
    let proxy = rabbit.proxy();
    let (service, _) = service(&site, Connector::from_uri(&rabbit.uri_via(&proxy)).unwrap());
    let (handle, running) = (service.handle(), tokio::spawn(service.run()));
    eventually("the lease", async || handle.status().leader).await;

    running.abort();
    eventually("every connection to close", async || proxy.counts().open == 0).await;
    drop(handle);
}
