//! What a client is doing on each server, as the driver's events tell it.
//!
//! When a call times out or is cancelled, the driver closes its connection and frees its place in the
//! pool. The server goes on with a write all the same, so each retry would add a connection and a
//! thread there. Such an operation is called abandoned.

use std::collections::HashMap;
use std::time::Instant;

use mongodb::ServerType;
use mongodb::event::EventHandler;
use mongodb::event::cmap::{CmapEvent, ConnectionClosedReason};
use mongodb::event::sdam::SdamEvent;
use mongodb::options::{ClientOptions, ServerAddress};
use tokio::sync::watch;

/// New calls wait while this many abandoned operations may still be running.
pub(crate) const MAX_ABANDONED: usize = 16;

/// Clones share one record.
#[derive(Clone, Default)]
pub(crate) struct Activity(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The primary, or the routers. What another server was left with holds up no call.
    writable: HashMap<ServerAddress, ServerType>,
    /// When each connection that is in use left the pool.
    in_use: HashMap<(ServerAddress, u32), Instant>,
    abandoned: HashMap<ServerAddress, Abandoned>,
}

#[derive(Clone, Copy)]
struct Abandoned {
    /// How many may still be running.
    count: usize,
    last_at: Instant,
}

/// A server that may be running abandoned operations, at one moment.
pub(crate) struct Snapshot {
    pub(crate) address: ServerAddress,
    pub(crate) is_router: bool,
    pub(crate) abandoned: usize,
    pub(crate) last_abandoned_at: Instant,
    /// How many operations a caller is waiting for.
    pub(crate) awaited: usize,
    /// No operation that a caller waits for, now or later, began before this.
    pub(crate) awaited_since: Instant,
}

impl Activity {
    /// Follows the client that will be built from `options`. Command events would name each
    /// operation, but the driver copies and decodes every reply to make them.
    pub(crate) fn observe(options: &mut ClientOptions) -> Self {
        let activity = Self::default();
        let (pool, topology) = (activity.clone(), activity.clone());
        options.cmap_event_handler = Some(EventHandler::callback(move |event| {
            pool.0.send_if_modified(|state| state.record_pool_event(event));
        }));
        options.sdam_event_handler = Some(EventHandler::callback(move |event| {
            if let SdamEvent::TopologyDescriptionChanged(change) = event {
                let servers = change.new_description.servers();
                let writable = servers.values().filter(|server| is_writable(server.server_type()));
                let writable =
                    writable.map(|it| (it.address().clone(), it.server_type())).collect();
                topology.0.send_modify(|state| state.writable = writable);
            }
        }));
        activity
    }

    /// Whether the driver knows a primary or a router.
    pub(crate) fn has_writable_server(&self) -> bool {
        !self.0.borrow().writable.is_empty()
    }

    /// Waits until few enough abandoned operations are left.
    pub(crate) async fn admit(&self) {
        let is_open = |state: &State| {
            state.to_end().map(|(_, abandoned)| abandoned.count).sum::<usize>() < MAX_ABANDONED
        };
        // It fails only without a sender, and this is one.
        let _ = self.0.subscribe().wait_for(is_open).await;
    }

    /// Waits until a server may be running an abandoned operation.
    pub(crate) async fn wait_for_abandoned(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.to_end().next().is_some()).await;
    }

    pub(crate) fn snapshots(&self) -> Vec<Snapshot> {
        let state = self.0.borrow();
        let snapshot = |(address, abandoned): (&ServerAddress, &Abandoned)| {
            let starts = state.in_use.iter().filter(|((server, _), _)| server == address);
            Snapshot {
                address: address.clone(),
                is_router: matches!(
                    state.writable.get(address),
                    Some(ServerType::Mongos | ServerType::LoadBalancer)
                ),
                abandoned: abandoned.count,
                last_abandoned_at: abandoned.last_at,
                awaited: starts.clone().count(),
                awaited_since: starts.map(|(_, at)| *at).min().unwrap_or_else(Instant::now),
            }
        };
        state.to_end().map(snapshot).collect()
    }

    /// Records how many of the snapshot's abandoned operations seem to be left. `None` closes the
    /// matter, while `Some(0)` asks for another look.
    pub(crate) fn record_left(&self, snapshot: &Snapshot, left: Option<usize>) {
        self.0.send_modify(|state| {
            let Some(abandoned) = state.abandoned.get_mut(&snapshot.address) else { return };
            let newer = abandoned.count.saturating_sub(snapshot.abandoned);
            abandoned.count = newer + left.unwrap_or(0);
            if left.is_none() && newer == 0 {
                state.abandoned.remove(&snapshot.address);
            }
        });
    }
}

/// Whether calls go to a server of this type.
pub(crate) fn is_writable(server: ServerType) -> bool {
    use ServerType::{LoadBalancer, Mongos, RsPrimary, Standalone};
    matches!(server, RsPrimary | Mongos | Standalone | LoadBalancer)
}

impl State {
    fn to_end(&self) -> impl Iterator<Item = (&ServerAddress, &Abandoned)> {
        self.abandoned.iter().filter(|(address, _)| self.writable.contains_key(address))
    }

    /// Says whether anyone who waits must look again.
    fn record_pool_event(&mut self, event: CmapEvent) -> bool {
        match event {
            CmapEvent::ConnectionCheckedOut(event) => {
                self.in_use.insert((event.address, event.connection_id), Instant::now());
            }
            CmapEvent::ConnectionCheckedIn(event) => {
                self.in_use.remove(&(event.address, event.connection_id));
            }
            CmapEvent::ConnectionClosed(event) => {
                self.in_use.remove(&(event.address.clone(), event.connection_id));
                if event.reason == ConnectionClosedReason::Dropped {
                    let count = self.abandoned.get(&event.address).map_or(0, |it| it.count) + 1;
                    let last_at = Instant::now();
                    self.abandoned.insert(event.address, Abandoned { count, last_at });
                    return true;
                }
            }
            CmapEvent::PoolClosed(event) => return self.abandoned.remove(&event.address).is_some(),
            _ => {}
        }
        false
    }
}
