//! How instances share feeds.
//!
//! Every instance applies the same rule to the stored leases, and carries out its own part of the
//! result. No instance coordinates the others. An outdated view can make two instances try one feed,
//! and the lease then lets only one of them run it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long an instance must have been ready before feeds are handed over to it. One that crashes at each
/// start then moves nothing.
pub const SETTLING_TIME: Duration = Duration::from_secs(5);

/// An instance that has not been ready for this long gives up the feeds that a ready one can run.
/// After an outage the instances recover within a shorter time of each other, and nothing moves.
pub const GIVING_UP_TIME: Duration = Duration::from_secs(15);

/// An instance, as the others see it. `K` names a feed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member<K> {
    /// The feeds that it would run: those of its config that are not paused, and have not halted there.
    pub feeds: BTreeSet<K>,
    /// Whether it reaches its servers.
    pub is_ready: bool,
    /// How long it has been ready, or not ready.
    pub age: Duration,
}

/// What one instance has to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Steps<K> {
    /// The feeds to start.
    pub start: Vec<K>,
    /// The feeds to stop cleanly, which frees their leases.
    pub stop: Vec<K>,
}

/// The member that should run each feed, as an index into `members`. `owners` gives the member that
/// holds each lease. All instances must list the members in the same order.
///
/// A feed stays with its owner, and one with no owner goes to the ready member with the fewest. Feeds
/// then move one at a time from the member with the most to the member with the fewest, until no two
/// differ by more than one.
pub fn assign<'a, K: Ord>(
    members: &'a [Member<K>],
    owners: &BTreeMap<K, usize>,
) -> BTreeMap<&'a K, usize> {
    let mut shares: Vec<Vec<&K>> = vec![Vec::new(); members.len()];
    let mut free = Vec::new();
    for feed in BTreeSet::from_iter(members.iter().flat_map(|member| &member.feeds)) {
        let has_lasted = |member: &Member<K>, is_ready: bool| {
            member.is_ready == is_ready
                && member.age >= GIVING_UP_TIME
                && member.feeds.contains(feed)
        };
        let keeps = |owner: &Member<K>| {
            let gives_up =
                has_lasted(owner, false) && members.iter().any(|it| has_lasted(it, true));
            owner.feeds.contains(feed) && !gives_up
        };
        match owners.get(feed).filter(|owner| members.get(**owner).is_some_and(keeps)) {
            Some(owner) => shares[*owner].push(feed),
            None => free.push(feed),
        }
    }
    // The feeds that few members can run go first, so that the others can even the shares out.
    let candidates = |feed: &'a K| (0..members.len()).filter(|i| members[*i].feeds.contains(feed));
    free.sort_by_cached_key(|feed| candidates(feed).count());
    for feed in free {
        let best = candidates(feed).min_by_key(|i| (!members[*i].is_ready, shares[*i].len()));
        best.into_iter().for_each(|member| shares[member].push(feed));
    }
    even_out(members, &mut shares);
    let assigned = shares.into_iter().enumerate();
    assigned.flat_map(|(member, feeds)| feeds.into_iter().map(move |feed| (feed, member))).collect()
}

/// What the member `me` has to do. `running` is what it has started and not yet seen end, whether or
/// not it has those leases.
pub fn steps<K: Ord + Clone>(
    me: usize,
    members: &[Member<K>],
    mut owners: BTreeMap<K, usize>,
    running: &BTreeSet<K>,
) -> Steps<K> {
    // A feed that is starting counts as owned, or each new lease would shuffle the other feeds.
    for feed in running {
        owners.entry(feed.clone()).or_insert(me);
    }
    let assigned = assign(members, &owners);
    let mine = assigned.iter().filter(|(_, member)| **member == me).map(|(feed, _)| *feed);
    let is_free = |feed: &&K| owners.get(feed).is_none_or(|owner| *owner == me);
    Steps {
        start: mine.filter(is_free).filter(|feed| !running.contains(feed)).cloned().collect(),
        stop: running.iter().filter(|feed| assigned.get(feed) != Some(&me)).cloned().collect(),
    }
}

/// The feeds that the instance `me` should ask for, where the instances know of each other only as
/// the `owners` of feeds. A feed that has been asked for counts as its next owner's.
pub fn requests<K: Ord + Clone, I: Ord>(me: &I, owners: &BTreeMap<K, I>) -> Vec<K> {
    let names = Vec::from_iter(BTreeSet::from_iter(owners.values().chain([me])));
    let index = |name: &I| names.partition_point(|other| *other < name);
    let member = Member { feeds: owners.keys().collect(), is_ready: true, age: SETTLING_TIME };
    let members = vec![member; names.len()];
    let assigned =
        assign(&members, &owners.iter().map(|(feed, name)| (feed, index(name))).collect());
    let mine = assigned.into_iter().filter(|(_, member)| *member == index(me));
    mine.map(|(feed, _)| *feed).filter(|feed| owners[*feed] != *me).cloned().collect()
}

fn even_out<K: Ord>(members: &[Member<K>], shares: &mut [Vec<&K>]) {
    let takes_over = |i: &usize| members[*i].is_ready && members[*i].age >= SETTLING_TIME;
    let mut pairs: Vec<(usize, usize)> = (0..members.len())
        .flat_map(|from| (0..members.len()).filter(takes_over).map(move |to| (from, to)))
        .collect();
    loop {
        let gap = |(from, to): (usize, usize)| shares[from].len().saturating_sub(shares[to].len());
        let Some((from, to)) = pairs.iter().copied().max_by_key(|pair| gap(*pair)) else { return };
        if gap((from, to)) < 2 {
            return;
        }
        match shares[from].iter().rposition(|feed| members[to].feeds.contains(feed)) {
            Some(index) => {
                let feed = shares[from].remove(index);
                shares[to].push(feed);
            }
            None => pairs.retain(|pair| *pair != (from, to)),
        }
    }
}
