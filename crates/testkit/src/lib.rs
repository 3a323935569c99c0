//! Real servers, faults and checks for the project's tests.
//!
//! Everything here panics with an explanation when it fails, since the caller is a test. Every
//! process that it starts dies with the test process, however that ends.
//!
//! ```no_run
//! use dispatcher_testkit::{Ledger, Mongo, Rabbit, commits_collection, unique};
//!
//! # async fn example() {
//! let (mongo, rabbit) = (Mongo::shared().await, Rabbit::shared().await);
//! let commits = commits_collection(&mongo.database("orders").await, "tw_master_commits").await;
//! let exchange = unique("commits");
//! let queue = rabbit.client().await.tap(&exchange, "headers").await;
//! let consumer = rabbit.consume(&queue);
//!
//! // Start the code under test here.
//!
//! let ledger = Ledger::new(10);
//! ledger.write(&commits, 100).await;
//! ledger.assert_delivered(&consumer).await;
//! # }
//! ```
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod background;
mod commit;
mod feed;
mod http;
mod ledger;
mod magicbus;
mod memory_store;
mod mongo;
mod mutate;
mod names;
mod node;
mod process;
mod programs;
mod proxy;
mod publisher_contract;
mod query_site;
mod rabbit;
mod reference;
mod server;
pub mod source_contract;
pub mod store_contract;
mod terminal;
mod tls;
mod tls_relay;
mod wait;
mod watchdog;

pub use commit::{Commit, commits_collection};
pub use fastrand::Rng;
pub use feed::{Daemon, Feed};
pub use http::http_get;
pub use ledger::{Audit, Ledger, Load};
pub use magicbus::magicbus;
pub use memory_store::MemoryStore;
pub use mongo::{MONGODB_URI_VARIABLE, Mongo, MongoOptions};
pub use mutate::Mutator;
pub use names::{free_port, unique};
pub use node::{Node, node, tapeworm};
pub use process::{Process, Signal, remove_package_variables};
pub use programs::tool;
pub use proxy::{Proxy, ProxyCounts};
pub use publisher_contract::{check_publisher, outcomes_of};
pub use query_site::QuerySite;
pub use rabbit::{
    Amqp, Consumer, Delivery, RABBITMQ_STREAM_URI_VARIABLE, RABBITMQ_URI_VARIABLE, Rabbit,
    RabbitOptions,
};
pub use reference::Reference;
pub use terminal::Terminal;
pub use tls::{Authority, Identity};
pub use tls_relay::TlsRelay;
pub use wait::{Outcome, TEST_TIMEOUT, eventually, eventually_within, in_time};
pub use watchdog::Scratch;
