//! Connects to the nodes that lead a stream's partitions.
//!
//! Another node would forward the messages, and could lose some between two that it delivers.

use std::collections::HashSet;

use dispatcher_amqp_link::StreamNode;
use dispatcher_core::Fault;

use crate::destination::Partition;
use crate::login::{Address, Login};

/// How often a configured address is tried while it always answers as the same node.
const ATTEMPTS: usize = 3;
/// The same once it has answered as another node too, and so is a load balancer.
const BALANCER_ATTEMPTS: usize = 40;

/// One connection for each leader. The configured nodes go first, because the names that nodes
/// advertise are often unknown outside their own network.
pub(crate) async fn connect(
    first: Login,
    nodes: &[StreamNode],
    partitions: &[Partition],
    name: &str,
) -> Result<Vec<Login>, Fault> {
    let node = first.connection.node.clone();
    let mut leaders = Leaders {
        missing: partitions.iter().map(|partition| partition.leader.clone()).collect(),
        found: Vec::new(),
    };
    leaders.offer(first).await;
    for node in nodes {
        leaders.try_address(node, name).await;
    }
    for (host, port) in leaders.missing.clone() {
        let login = Login::open(&node.at(&host, port), name).await.map_err(|fault| {
            fault.with_context("cannot reach the stream's leader").with_fix(
                "list every node in rabbitmq.stream_uri, or set stream.advertised_host and \
                 stream.advertised_port on each node to an address that this machine can reach",
            )
        })?;
        leaders.offer(login).await;
    }
    Ok(leaders.found)
}

struct Leaders {
    missing: HashSet<Address>,
    found: Vec<Login>,
}

impl Leaders {
    async fn offer(&mut self, login: Login) {
        if self.missing.remove(&login.address) {
            self.found.push(login)
        } else {
            login.close().await
        }
    }

    async fn try_address(&mut self, node: &StreamNode, name: &str) {
        let (mut answered, mut failures) = (HashSet::new(), 0);
        for attempt in 0..BALANCER_ATTEMPTS {
            let is_direct = attempt >= ATTEMPTS && answered.len() < 2;
            if self.missing.is_empty() || is_direct || failures > answered.len() {
                return;
            }
            match Login::open(node, name).await {
                Ok(login) => {
                    answered.insert(login.address.clone());
                    self.offer(login).await;
                }
                Err(_) => failures += 1,
            }
        }
    }
}
