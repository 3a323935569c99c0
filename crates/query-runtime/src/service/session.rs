//! What the parts of an active instance share.

use std::sync::Arc;

use dispatcher_amqp_link::Link;

use super::engine::SharedEngine;
use super::feeds::Feeds;
use super::fenced::FencedRegistry;
use super::replies::Replies;
use super::setup::Setup;

/// Lasts from gaining the lease until losing the lease or the broker. The next session
/// begins from the registry and sends full results, so nothing that was missed has to be remembered.
pub(super) struct LeaderSession {
    pub(super) setup: Arc<Setup>,
    pub(super) engine: Arc<SharedEngine>,
    pub(super) registry: FencedRegistry,
    /// The connection that reads an external feed's changes. Its loss ends the session.
    pub(super) link: Arc<Link>,
    pub(super) feeds: Feeds,
    pub(super) replies: Replies,
    pub(super) max_result_size: usize,
}
