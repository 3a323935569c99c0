//! A service's servers and settings.

use std::time::Duration;

use dispatcher_amqp_link::Connector;
use dispatcher_mongo_link::MongoLink;
use dispatcher_query::Policy;

use super::{Handle, Registry};
use crate::Topology;

#[derive(Debug)]
pub(super) struct Setup {
    pub(super) mongo: MongoLink,
    pub(super) broker: Connector,
    pub(super) topology: Topology,
    pub(super) registry: Registry,
    pub(super) policy: Policy,
    pub(super) has_own_feed: bool,
    pub(super) lease_ttl: Duration,
    pub(super) handle: Handle,
}
