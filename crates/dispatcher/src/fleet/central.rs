//! Follows the central state and the list of databases, and takes this instance's share of the feeds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dispatcher_core::balance::{self, Member, Steps};
use dispatcher_core::{ClusterTime, Fault};
use dispatcher_store_mongo::{CentralState, FleetView, Instance};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::dropped::Dropped;
use super::shared::Shared;
use crate::feed::Feed;
use crate::feeds::Feeds;
use crate::resolve::Resolved;

const INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// How long the first assignment of feeds waits to learn whether this instance reaches the broker.
const FIRST_PROBE_WAIT: Duration = Duration::from_secs(2);
/// This many feeds can each search the oplog without slowing the others.
const FEW_FEEDS: usize = 3;

struct Coordinator<'a> {
    shared: &'a Shared,
    state: &'a CentralState,
    instance: &'a Instance,
    is_ready: &'a AtomicBool,
    /// What the feeds were last made from.
    inputs: Option<Inputs>,
    resolved: Resolved,
    dropped: Dropped,
}

struct Inputs {
    config: Arc<Feeds>,
    listed: BTreeSet<String>,
    /// The checkpoints whose databases are not listed.
    unlisted: BTreeSet<String>,
}

pub(super) async fn coordinate(
    shared: &Shared,
    state: &CentralState,
    instance: &Instance,
) -> Infallible {
    let is_ready = AtomicBool::new(false);
    let probe = async || {
        let has_working_feed = shared.slots().has_working_feed();
        let problems = shared.probe.problems(&shared.config(), has_working_feed).await;
        is_ready.store(problems.is_empty(), Ordering::Relaxed);
    };
    let probes = async {
        loop {
            probe().await;
            sleep(PROBE_INTERVAL).await;
        }
    };
    let rounds = async {
        let _ = timeout(FIRST_PROBE_WAIT, probe()).await;
        let (resolved, dropped) = Default::default();
        let mut coordinator = Coordinator {
            shared,
            state,
            instance,
            is_ready: &is_ready,
            inputs: None,
            resolved,
            dropped,
        };
        loop {
            let fault = coordinator.round().await.err();
            coordinator.record_fault(fault);
            sleep(INTERVAL).await;
        }
    };
    tokio::select! {
        never = instance.keep_lease() => never,
        never = probes => never,
        never = rounds => never,
    }
}

impl Coordinator<'_> {
    async fn round(&mut self) -> Result<(), Fault> {
        let seen = async { Ok((self.instance.held().await?, self.instance.view().await?)) }.await;
        let (id, mut view) = seen.inspect_err(|_: &Fault| self.withdraw())?;
        let config = self.shared.config();
        // The feeds that are known go on, and take commands, even if no others can be found.
        let listed = self.find_feeds(config, &view).await;
        if self.inputs.is_some() {
            for id in self.take_share(&id, &mut view) {
                self.state.release(&id, &view.checkpoints[&id]).await?;
            }
        }
        self.dropped.review(self.shared, self.state, &view, &listed?).await
    }

    /// Gives the databases that exist.
    async fn find_feeds(
        &mut self,
        config: Arc<Feeds>,
        view: &FleetView,
    ) -> Result<BTreeSet<String>, Fault> {
        let listed = match config.has_discovery() {
            true => BTreeSet::from_iter(config.mongo.databases().await?),
            false => BTreeSet::new(),
        };
        let is_unlisted = |id: &&String| !listed.contains(CentralState::database_of(id));
        let unlisted = view.checkpoints.keys().filter(is_unlisted).cloned().collect();
        self.update_feeds(Inputs { config, listed: listed.clone(), unlisted }, view).await?;
        Ok(listed)
    }

    /// An instance that cannot see its share would start none of it, so it asks for no more feeds.
    fn withdraw(&self) {
        let slots = self.shared.slots();
        let running = slots.all.iter().filter(|(_, slot)| slot.should_run() && !slots.is_stopping);
        self.instance.announce(&running.map(|(id, _)| id.clone()).collect(), false);
    }

    fn record_fault(&self, fault: Option<Fault>) {
        let mut slots = self.shared.slots();
        let fault = fault.map(|fault| fault.or_summary("cannot use the central state"));
        match (&slots.fault, &fault) {
            (last, Some(fault)) if last.as_ref() != Some(fault) => {
                warn!(fix = fault.fix(), "{fault}")
            }
            (Some(_), None) => info!("the central state can be used again"),
            _ => {}
        }
        slots.fault = fault;
    }

    async fn update_feeds(&mut self, inputs: Inputs, view: &FleetView) -> Result<(), Fault> {
        let Inputs { config, listed, unlisted } = &inputs;
        let last = self.inputs.as_ref().filter(|last| Arc::ptr_eq(&last.config, config));
        if last.is_some_and(|last| (&last.listed, &last.unlisted) == (listed, unlisted)) {
            return Ok(());
        }
        let mut existing = Vec::new();
        for discovery in &config.discoveries {
            existing.push(self.state.record_discovery(&discovery.name, listed).await?);
        }
        let earlier = if last.is_some() { &self.resolved.feeds[..] } else { &[] };
        let resolved = config.resolve(listed, unlisted, &existing, earlier).await;
        for (feed, fault) in
            resolved.refused.iter().filter(|it| !self.resolved.refused.contains(it))
        {
            error!(
                feed,
                fix = fault.fix(),
                "cannot make the feed of a discovered database: {fault}"
            );
        }
        let is_reload = self.inputs.is_some() && last.is_none();
        let changes = self.shared.set_feeds(&resolved.feeds, is_reload);
        if !is_reload && changes.added > 0 && config.has_discovery() {
            info!(added = changes.added, feeds = resolved.feeds.len(), "discovered feeds");
        }
        self.shared.watch_writes(&resolved.feeds, early_position(&resolved.feeds, view));
        (self.inputs, self.resolved) = (Some(inputs), resolved);
        Ok(())
    }

    /// Assigns this instance its feeds. It gives the checkpoints whose leases this instance holds
    /// without running their feeds.
    fn take_share(&self, id: &str, view: &mut FleetView) -> Vec<String> {
        let FleetView { ids, members, checkpoints, .. } = view;
        let mut slots = self.shared.slots();
        for (id, slot) in &mut slots.all {
            slot.set_control(checkpoints.get(id).map(|it| it.control.clone()).unwrap_or_default());
        }
        let runnable =
            slots.all.iter().filter(|(_, slot)| slot.is_runnable() && !slots.is_stopping);
        let feeds = BTreeSet::from_iter(runnable.map(|(id, _)| id.clone()));
        let is_ready = self.is_ready.load(Ordering::Relaxed);
        self.instance.announce(&feeds, is_ready);
        self.shared.changed.notify_one();

        let index: HashMap<&str, usize> = ids.iter().map(String::as_str).zip(0..).collect();
        let Some(&me) = index.get(id) else { return Vec::new() };
        let age = if members[me].is_ready == is_ready { members[me].age } else { Duration::ZERO };
        members[me] = Member { feeds, is_ready, age };
        let mut owners = BTreeMap::new();
        for (id, checkpoint) in checkpoints.iter() {
            let owner = checkpoint.holder.as_deref().and_then(|holder| index.get(holder));
            owners.extend(owner.map(|owner| (id.clone(), *owner)));
            if checkpoint.control.is_paused {
                members.iter_mut().for_each(|member| _ = member.feeds.remove(id));
            }
        }
        let own = Vec::from_iter(
            owners.iter().filter(|(_, owner)| **owner == me).map(|(id, _)| id.clone()),
        );
        let running = slots.all.iter().filter(|(_, slot)| slot.is_assigned || slot.run.is_some());
        let running = running.map(|(id, _)| id.clone()).collect();
        let Steps { start, stop } = balance::steps(me, members, owners, &running);
        for (ids, is_assigned) in [(start, true), (stop, false)] {
            for id in ids {
                slots.all.entry(id).and_modify(|slot| slot.is_assigned = is_assigned);
            }
        }
        slots.is_starting = false;
        let is_stray =
            |id: &String| slots.all.get(id).is_none_or(|it| it.run.is_none() && !it.should_run());
        own.into_iter().filter(is_stray).collect()
    }
}

/// A time before the positions of all but a few of the feeds that will run. A shared stream that begins
/// there saves them a search of the oplog each, and a few that are far behind do not hold it up.
fn early_position(feeds: &[Feed], view: &FleetView) -> Option<ClusterTime> {
    let checkpoints = feeds.iter().filter_map(|feed| view.checkpoints.get(&feed.id()));
    let running = checkpoints.filter(|it| !it.control.is_paused && !it.has_halted);
    let mut positions = Vec::from_iter(running.filter_map(|it| it.position));
    positions.sort();
    positions.get(FEW_FEEDS).map(|time| time.previous())
}
