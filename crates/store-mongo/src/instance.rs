//! One lease for all the feeds of an instance.
//!
//! A checkpoint names the instance that holds it, and the lease lasts as long as that instance's
//! document exists. Only an expired document is deleted, and a renewal never creates one. An instance
//! whose renewal succeeds has therefore lost no feed.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use dispatcher_core::balance::Member;
use dispatcher_core::{Fault, FaultClass, SnapshotRequest};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use crate::central::{CentralState, CheckpointView};
use crate::checkpoint::{expiry, owner_name};
use crate::location::{INSTANCES, Location};

const FORMAT: i32 = 1;
const SHORTEST_TTL: Duration = Duration::from_millis(200);
/// How long a feed waits for a renewal before it reports a failure.
const RENEWAL_WAIT: Duration = Duration::from_secs(5);

/// A running instance's document in the central state. Clones share it.
#[derive(Clone, Debug)]
pub struct Instance(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: CentralState,
    ttl: Duration,
    lease: watch::Sender<Lease>,
    announced: Mutex<Announcement>,
    has_news: Notify,
    /// The requests for snapshots as last read, by checkpoint.
    requests: Mutex<HashMap<String, Vec<SnapshotRequest>>>,
}

#[derive(Clone, Debug)]
struct Lease {
    /// The document's `_id`. It is replaced once the document has gone.
    id: String,
    /// When the last renewal that succeeded was sent.
    renewed_at: Option<Instant>,
    /// When the last gap in its renewals ended, if it has had one.
    recovered_at: Option<Instant>,
    /// Why the last renewal failed, if it did.
    fault: Option<Fault>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Announcement {
    feeds: Arc<BTreeSet<String>>,
    is_ready: bool,
}

/// The instances and their leases at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FleetView {
    /// Each instance's id, sorted.
    pub ids: Vec<String>,
    /// The instances, in the same order. Their feeds are named by the `_id` of their checkpoints.
    pub members: Vec<Member<String>>,
    /// Every checkpoint, by its `_id`.
    pub checkpoints: HashMap<String, CheckpointView>,
}

impl Instance {
    /// It has no lease until [`keep_lease`](Self::keep_lease) runs. The others take its feeds over
    /// once it has not renewed that lease for `ttl`.
    pub fn new(state: &CentralState, ttl: Duration) -> Self {
        Self(Arc::new(Shared {
            state: state.clone(),
            ttl: ttl.max(SHORTEST_TTL),
            lease: watch::Sender::new(Lease::new()),
            announced: Mutex::default(),
            has_news: Notify::new(),
            requests: Mutex::default(),
        }))
    }

    /// The `lease_ttl` of its feeds. Their renewals reach no server, and succeed while this much of
    /// the instance's lease is left.
    pub fn feed_ttl(&self) -> Duration {
        self.0.ttl / 2
    }

    /// Its id in a [`FleetView`].
    pub fn id(&self) -> String {
        self.0.lease.borrow().id.clone()
    }

    /// Waits until its lease has enough time left for a feed, and gives its id.
    pub async fn held(&self) -> Result<String, Fault> {
        self.held_for(self.feed_ttl()).await
    }

    /// Tells the other instances which feeds this one would run, and whether it reaches its servers.
    pub fn announce(&self, feeds: &BTreeSet<String>, is_ready: bool) {
        let mut announced = lock(&self.0.announced);
        if *announced.feeds != *feeds || announced.is_ready != is_ready {
            *announced = Announcement { feeds: Arc::new(feeds.clone()), is_ready };
            self.0.has_news.notify_one();
        }
    }

    /// Renews the lease for ever.
    pub async fn keep_lease(&self) -> Infallible {
        // Its pool is its own, since the saves of many feeds must not delay it.
        let link = self.0.state.location(INSTANCES, "").link.separate();
        let (mut renewals, mut written) = (0, None);
        loop {
            let (sent_at, announced) = (Instant::now(), lock(&self.0.announced).clone());
            let location = Location { link: link.clone(), ..self.location() };
            let is_news = written.take().is_none_or(|written| written != announced);
            match self.renew(&location, renewals, is_news.then_some(&announced)).await {
                Ok(true) => {
                    (renewals, written) = (renewals + 1, Some(announced));
                    self.0.lease.send_modify(|lease| lease.renewed(sent_at, self.0.ttl));
                }
                Ok(false) => {
                    tracing::warn!(
                        "this instance's lease has ended, so other instances may have taken its feeds"
                    );
                    renewals = 0;
                    self.0.lease.send_replace(Lease::new());
                    continue;
                }
                Err(fault) => self.0.lease.send_modify(|lease| lease.fault = Some(fault)),
            }
            let _ = timeout_at(sent_at + self.0.ttl / 6, self.0.has_news.notified()).await;
        }
    }

    /// Reads the instances and then the checkpoints, and ends the leases that have expired.
    pub async fn view(&self) -> Result<FleetView, Fault> {
        let pipeline = [
            doc! { "$match": { "renewals": { "$exists": true } } },
            doc! { "$sort": { "_id": 1 } },
            doc! { "$set": { "now": "$$NOW" } },
        ];
        let location = self.location();
        let found = location.call("read the instances", async |instances| {
            futures_util::TryStreamExt::try_collect(instances.aggregate(pipeline).await?).await
        });
        let found: Vec<Document> = found.await?;
        let (mut ids, mut members) = (Vec::new(), Vec::new());
        for instance in &found {
            let Ok(id) = instance.get_str("_id") else { continue };
            let time = |field| instance.get_datetime(field).map_or(DateTime::MIN, |time| *time);
            let has_expired = time("expiresAt") <= time("now");
            if has_expired && self.may_end_others() && location.end_instance(id).await? {
                continue;
            }
            let feeds = instance.get_array("feeds").into_iter().flatten().filter_map(Bson::as_str);
            ids.push(id.to_owned());
            members.push(Member {
                feeds: feeds.map(str::to_owned).collect(),
                is_ready: !has_expired && instance.get_bool("ready").unwrap_or(false),
                age: time("now").saturating_duration_since(time(if has_expired {
                    "now"
                } else {
                    "since"
                })),
            });
        }
        let checkpoints = self.0.state.checkpoints().await?;
        let requested = checkpoints.iter().filter(|(_, view)| !view.requests.is_empty());
        *lock(&self.0.requests) =
            requested.map(|(id, view)| (id.clone(), view.requests.clone())).collect();
        Ok(FleetView { ids, members, checkpoints })
    }

    /// Ends the lease. Call it once no feed publishes, and `keep_lease` is no longer polled.
    pub async fn leave(&self) -> Result<(), Fault> {
        let location = self.location();
        location.delete("end the instance's lease", doc! { "_id": &location.key }).await.map(drop)
    }

    /// Waits until the lease lasts for `ttl` from now, and gives the instance's id.
    pub(crate) async fn held_for(&self, ttl: Duration) -> Result<String, Fault> {
        let needed = Instant::now() + ttl;
        let lasts = |lease: &Lease| lease.renewed_at.is_some_and(|at| at + self.0.ttl >= needed);
        let mut lease = self.0.lease.subscribe();
        if let Ok(Ok(lease)) = timeout(RENEWAL_WAIT, lease.wait_for(lasts)).await {
            return Ok(lease.id.clone());
        }
        // It concerns every feed, and they all go on once it is mended.
        let fault = lease.borrow().fault.clone().map(|it| it.with_class(FaultClass::Transient));
        Err(fault.unwrap_or_else(|| {
            Fault::transient("MongoDB is slow to renew this instance's lease")
                .with_fix("check MongoDB's load, and that most members of the replica set are up")
        }))
    }

    pub(crate) fn snapshot_requests(&self, checkpoint: &str) -> Vec<SnapshotRequest> {
        lock(&self.0.requests).get(checkpoint).cloned().unwrap_or_default()
    }

    fn location(&self) -> Location {
        self.0.state.location(INSTANCES, &self.id())
    }

    /// After an outage of MongoDB every lease has expired, and each instance needs time to renew.
    fn may_end_others(&self) -> bool {
        let lease = self.0.lease.borrow();
        lease.renewed_at.is_some_and(|at| at.elapsed() < self.0.ttl)
            && lease.recovered_at.is_none_or(|since| since.elapsed() >= self.0.ttl)
    }

    /// Says whether the document is still there. One with fewer `renewals` was restored from a backup.
    async fn renew(
        &self,
        location: &Location,
        renewals: i64,
        news: Option<&Announcement>,
    ) -> Result<bool, Fault> {
        let mut fields = doc! { "expiresAt": expiry(self.0.ttl), "renewals": renewals + 1 };
        if let Some(Announcement { feeds, is_ready }) = news {
            fields.insert("feeds", doc! { "$literal": Vec::from_iter(feeds.iter()) });
            let since = doc! { "$cond": [{ "$eq": ["$ready", is_ready] }, "$since", "$$NOW"] };
            fields.extend(doc! { "ready": is_ready, "since": since });
        }
        if renewals > 0 {
            let unbroken = doc! { "renewals": { "$gte": renewals } };
            let change = vec![doc! { "$set": fields }];
            return location.update("renew the instance's lease", unbroken, change).await;
        }
        location.link.require_mongodb().await?;
        let owner = doc! { "$literal": owner_name() };
        fields.extend(doc! { "format": FORMAT, "owner": owner });
        location.upsert("register the instance", vec![doc! { "$set": fields }]).await.map(|()| true)
    }
}

impl Lease {
    fn new() -> Self {
        Self { id: Uuid::new_v4().to_string(), renewed_at: None, recovered_at: None, fault: None }
    }

    fn renewed(&mut self, sent_at: Instant, ttl: Duration) {
        if self.renewed_at.replace(sent_at).is_some_and(|last| last.elapsed() >= ttl / 2) {
            self.recovered_at = Some(Instant::now());
        }
        self.fault = None;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
