//! The two publishers and the reader that dispatcherd is compared with. They share no code with it.
//!
//! The publishers send copies of a message that dispatcherd made, and so spend nothing on encoding.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::{BasicPublishArguments, Channel, ConfirmSelectArguments};
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, Nack, Return};
use anyhow::{Context, Result, ensure};
use bson::{Timestamp, doc};
use dispatcher_testkit::{Amqp, Delivery, Feed, in_time};
use futures_util::TryStreamExt;
use mongodb::options::WriteConcern;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tokio::sync::Semaphore;

use super::rig::Sample;

/// dispatcherd's default window.
const WINDOW: usize = 1024;
const WINDOW_BYTES: usize = 16 << 20;

/// Publishes `count` messages with a window of confirms, on one thread, with no MongoDB.
pub(crate) async fn bare(uri: String, message: Delivery, count: usize) -> Result<Sample> {
    let window = WINDOW.min(WINDOW_BYTES / message.body.len());
    with_window(uri, message, count, window).await
}

/// The same, with one unconfirmed message at most.
pub(super) async fn round_trips(uri: String, message: Delivery, count: usize) -> Result<Sample> {
    with_window(uri, message, count, 1).await
}

async fn with_window(
    uri: String,
    message: Delivery,
    count: usize,
    window: usize,
) -> Result<Sample> {
    let publish = async move || {
        let publisher = Publisher::connect(&uri, window).await?;
        let clock = Clock::start();
        for _ in 0..count {
            publisher.publish(&message).await?;
        }
        publisher.settle().await?;
        Ok(clock.stop(count))
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    tokio::task::spawn_blocking(move || runtime()?.block_on(in_time("confirms", publish()))).await?
}

/// For each of `count` commits: publishes, awaits the confirm, and saves with majority concern.
pub(super) async fn serial(
    uri: &str,
    message: &Delivery,
    feed: &Feed,
    count: usize,
) -> Result<Sample> {
    let publisher = Publisher::connect(uri, 1).await?;
    let mut commits = feed.commits.find(doc! {}).limit(count as i64).await?;
    let checkpoints = feed.checkpoints();
    let clock = Clock::start();
    while let Some(commit) = commits.try_next().await? {
        publisher.publish(message).await?;
        in_time("a confirm", publisher.settle()).await?;
        let position = doc! { "$set": { "lastCommitToken": commit.get("token") } };
        let save = checkpoints.update_one(doc! { "_id": "serial" }, position).upsert(true);
        save.write_concern(WriteConcern::majority()).await?;
    }
    Ok(clock.stop(count))
}

/// Reads `count` inserts from the feed's change stream, and neither decodes nor publishes them. It
/// asks for the same fields as dispatcherd.
pub(super) async fn change_stream(feed: &Feed, since: Timestamp, count: usize) -> Result<Sample> {
    let pipeline = [
        doc! { "$changeStream": { "startAtOperationTime": since } },
        doc! { "$match": { "operationType": "insert" } },
        doc! { "$project": { "operationType": 1, "fullDocument": 1 } },
    ];
    let clock = Clock::start();
    let mut events = feed.commits.aggregate(pipeline).await?;
    let read = async {
        for _ in 0..count {
            ensure!(events.advance().await?, "the change stream has ended");
        }
        Ok(clock.stop(count))
    };
    in_time("the change stream", read).await
}

struct Publisher {
    amqp: Amqp,
    window: usize,
    room: Arc<Semaphore>,
}

impl Publisher {
    async fn connect(uri: &str, window: usize) -> Result<Self> {
        let amqp = Amqp::connect(uri).await;
        let room = Arc::new(Semaphore::new(window));
        let confirms = Confirms { room: room.clone(), through: 0, beyond: BTreeSet::new() };
        amqp.channel().register_callback(confirms).await?;
        amqp.channel().confirm_select(ConfirmSelectArguments::new(false)).await?;
        Ok(Self { amqp, window, room })
    }

    async fn publish(&self, message: &Delivery) -> Result<()> {
        self.room.acquire().await.context("the broker refused a message")?.forget();
        let mut target = BasicPublishArguments::new(&message.exchange, &message.routing_key);
        target.mandatory(true);
        let (properties, body) = (message.properties.clone(), message.body.clone());
        Ok(self.amqp.channel().basic_publish(properties, body, target).await?)
    }

    async fn settle(&self) -> Result<()> {
        let all = self.room.acquire_many(self.window as u32).await;
        all.map(drop).context("the broker refused a message")
    }
}

/// Gives the window its room back. Anything but a confirm closes it.
struct Confirms {
    room: Arc<Semaphore>,
    /// Every tag up to this one is confirmed.
    through: u64,
    beyond: BTreeSet<u64>,
}

type Handled<T = ()> = Result<T, amqprs::error::Error>;

#[async_trait::async_trait]
impl ChannelCallback for Confirms {
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        let before = self.through as usize + self.beyond.len();
        if ack.mutiple() {
            self.through = self.through.max(ack.delivery_tag());
            self.beyond = self.beyond.split_off(&(self.through + 1));
        } else {
            self.beyond.insert(ack.delivery_tag());
        }
        while self.beyond.remove(&(self.through + 1)) {
            self.through += 1;
        }
        self.room.add_permits(self.through as usize + self.beyond.len() - before);
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        self.room.close();
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {
        self.room.close();
    }

    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Handled {
        self.room.close();
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Handled {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Handled<bool> {
        Ok(active)
    }
}

/// Wall time, and the processor time of this process, which does nothing else meanwhile.
struct Clock(Instant, Duration);

impl Clock {
    fn start() -> Self {
        Self(Instant::now(), cpu_time())
    }

    fn stop(self, count: usize) -> Sample {
        Sample {
            per_second: count as f64 / self.0.elapsed().as_secs_f64(),
            cpu_micros: (cpu_time() - self.1).as_micros() as f64 / count as f64,
            peak_megabytes: f64::NAN,
        }
    }
}

fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).expect("this process's usage");
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}
