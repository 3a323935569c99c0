//! Messages go to the node that leads their stream, however the cluster is reached.

use amqprs::channel::{ExchangeDeclareArguments, QueueBindArguments};
use dispatcher_adapter_rabbitmq_stream::{Connector, StreamPublisher};
use dispatcher_testkit::{Amqp, Consumer, Proxy, Rabbit, RabbitOptions, eventually, unique};
use serde_json::json;

use crate::fixture::*;

const NODES: usize = 3;

/// One test, since a cluster takes long to start.
#[tokio::test]
async fn the_leader_is_found_in_a_list_behind_a_load_balancer_and_at_its_advertised_address() {
    let rabbit = Rabbit::start(RabbitOptions::new().streams().three_nodes()).await;
    let name = unique("spread");
    declare_a_partition_on_each_node(&rabbit, &name).await;
    let nodes = rabbit.stream_proxies();
    nodes.iter().for_each(Proxy::record);
    let balancer = Proxy::round_robin(nodes.iter().map(Proxy::address).collect());
    let balanced = rabbit.stream_uri_via(&balancer);
    let listed = Vec::from_iter(nodes.iter().map(|node| rabbit.stream_uri_via(node)));
    let carriers = |id: &str| Vec::from_iter((0..NODES).filter(|n| nodes[*n].has_carried(id)));
    let send = async |uris: &[String], leader: usize| {
        let connector = Connector::from_stream_uris(uris).unwrap();
        let publisher = StreamPublisher::new(connector, format!("{name}-{leader}"));
        let id = unique("message");
        assert_confirmed(&mut connected(publisher).await, &message(&id)).await;
        carriers(&id)
    };

    for leader in [2, 1, 0] {
        assert_eq!(send(&listed, leader).await, [leader]);
        assert_eq!(send(std::slice::from_ref(&balanced), leader).await, [leader]);
    }
    // No configured address reaches this leader, so the message passes no proxy.
    assert_eq!(send(&listed[..1], 2).await, [0; 0]);

    let mut publisher = connected(partitioned(&balanced, &name, NODES as u16)).await;
    eventually("one connection for each leader", async || {
        let open = Vec::from_iter(nodes.iter().map(|node| node.counts().open));
        if open == [1; NODES] { Ok(()) } else { Err(open) }
    })
    .await;
    let mut ids = vec![Vec::new(); NODES];
    for id in (10..40).map(|number| format!("keyed-message-{number}")) {
        assert_confirmed(&mut publisher, &message(&id)).await;
        let [node] = carriers(&id)[..] else { panic!("{id} passed {:?}", carriers(&id)) };
        ids[node].push(id);
    }
    for (node, ids) in ids.iter().enumerate() {
        let earlier = if node == 2 { 3 } else { 2 };
        let partition =
            Consumer::of_stream(vec![rabbit.uris().remove(node)], &format!("{name}-{node}"), 0);
        partition.wait_for(earlier + ids.len()).await;
        assert!(!ids.is_empty() && partition.ids()[earlier..] == *ids, "{node}: {ids:?}");
    }
}

/// Declares a super stream whose partition N is on node N alone.
async fn declare_a_partition_on_each_node(rabbit: &Rabbit, name: &str) {
    let mut exchange = ExchangeDeclareArguments::new(name, "direct");
    exchange.durable(true).arguments(Amqp::table(&json!({ "x-super-stream": true })));
    rabbit.client().await.channel().exchange_declare(exchange).await.unwrap();
    for (node, uri) in rabbit.uris().iter().enumerate() {
        let (amqp, partition) = (Amqp::connect(uri).await, format!("{name}-{node}"));
        let arguments = json!({
            "x-queue-type": "stream",
            "x-queue-leader-locator": "client-local",
            "x-initial-cluster-size": 1,
        });
        amqp.declare_queue_with(&partition, arguments).await;
        let mut binding = QueueBindArguments::new(&partition, name, &node.to_string());
        binding.arguments(Amqp::table(&json!({ "x-stream-partition-order": node })));
        amqp.channel().queue_bind(binding).await.unwrap();
    }
}
