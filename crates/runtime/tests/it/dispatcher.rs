//! The loop, on ports in memory and a paused clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::{Bson, rawdoc};
use dispatcher_core::{
    ClusterTime, Deleter, Entry, Event, Fault, Message, Outcome, Phase, Point, Position, Progress,
    Publisher, ResumeState, Source, Store, Tag,
};
use dispatcher_runtime::encode::Commits;
use dispatcher_runtime::{Budget, Dispatcher, EventStream, Missed};
use tokio::time::{Instant, sleep};

/// Gives this many commits of 1 KB, and then ends.
struct Numbers {
    next: u32,
    count: u32,
}

fn after(count: u32) -> Position {
    Position::new(ClusterTime { seconds: 1, increment: count }, Point::Before)
}

impl Source for Numbers {
    async fn now(&mut self) -> Result<Position, Fault> {
        Ok(after(0))
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.next = from.time.increment;
        Ok(())
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::new();
        for n in (self.next..self.count).take(max_bytes / 1000) {
            let commit = rawdoc! {
                "_id": n as i32, "id": n.to_string(), "streamId": n as i32, "text": "x".repeat(950),
            };
            entries.extend([Entry::Document(commit), Entry::Position(after(n + 1))]);
            self.next = n + 1;
        }
        entries.extend((self.next == self.count).then_some(Entry::End));
        Ok(entries)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Confirms,
    Silent,
    Panics,
    /// The link fails at the message with this id.
    FailsAt(&'static str),
    /// Every link fails until this time, and then the broker confirms, or stays silent.
    Returns {
        at: Instant,
        silent: bool,
    },
}

struct Sink(Mood, Vec<(Tag, Outcome)>);

impl Publisher for Sink {
    async fn connect(&mut self) -> Result<(), Fault> {
        self.1.clear();
        Ok(())
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        assert!(self.0 != Mood::Panics, "a bug in an adapter");
        if matches!(self.0, Mood::FailsAt(id) if id == message.id) {
            return Err(Fault::transient("its exchange cannot be declared"));
        }
        if matches!(self.0, Mood::Returns { at, .. } if Instant::now() < at) {
            return Err(Fault::transient("the connection was reset"));
        }
        let silent = matches!(self.0, Mood::Silent | Mood::Returns { silent: true, .. });
        self.1.extend((!silent).then_some((tag, Outcome::Confirmed)));
        Ok(())
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        if self.1.is_empty() {
            std::future::pending::<()>().await;
        }
        Ok(std::mem::take(&mut self.1))
    }
}

#[derive(Clone, Default)]
struct Plain(Arc<Mutex<Option<ResumeState>>>);

impl Plain {
    fn progress(&self) -> Progress {
        self.0.lock().unwrap().clone().unwrap().progress
    }
}

impl Store for Plain {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        Ok(self.0.lock().unwrap().clone())
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        *self.0.lock().unwrap() = Some(state.clone());
        Ok(())
    }
}

/// Fails its first call, and notes the ids of the others.
#[derive(Clone, Default)]
struct FlakyDeleter {
    has_failed: bool,
    deleted: Arc<Mutex<Vec<Bson>>>,
}

impl Deleter for FlakyDeleter {
    async fn delete(&mut self, ids: &[Bson]) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.has_failed, true) {
            return Err(Fault::transient("there is no primary"));
        }
        self.deleted.lock().unwrap().extend_from_slice(ids);
        Ok(())
    }
}

fn feed(count: u32, mood: Mood, store: &Plain) -> Dispatcher {
    Dispatcher::new(
        Numbers { next: 0, count },
        Sink(mood, Vec::new()),
        store.clone(),
        Commits::new("shop", "commits"),
    )
}

async fn all(mut events: EventStream) -> Vec<Result<Event, Missed>> {
    let mut all = Vec::new();
    while let Some(event) = events.next().await {
        all.push(event);
    }
    all
}

#[tokio::test(start_paused = true)]
async fn a_feed_reports_its_start_each_delivery_and_its_end_and_then_resumes() {
    let store = Plain::default();
    for (count, opening) in [
        (1, Event::Started(Progress::Live(after(0)))),
        (2, Event::Resumed(Progress::Live(after(1)))),
    ] {
        let dispatcher = feed(count, Mood::Confirms, &store);
        let events = dispatcher.handle().events();
        dispatcher.run().await.unwrap();

        let events = all(events).await;
        let [Ok(first), Ok(Event::Dispatched(commit)), Ok(Event::Stopped)] = &events[..] else {
            panic!("{events:?}")
        };
        assert_eq!((first, &commit.id), (&opening, &(count - 1).to_string()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_feed_with_a_deleter_deletes_each_document_before_it_ends() {
    let (store, deleter) = (Plain::default(), FlakyDeleter::default());
    feed(2500, Mood::Confirms, &store).deleter(deleter.clone()).run().await.unwrap();

    assert_eq!(*deleter.deleted.lock().unwrap(), Vec::from_iter((0..2500).map(Bson::Int32)));
    assert_eq!(store.progress(), Progress::Live(after(2500)));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_breaks_every_link_does_not_hold_back_those_before_it() {
    let store = Plain::default();
    let dispatcher = feed(10, Mood::FailsAt("7"), &store);
    let handle = dispatcher.handle();
    tokio::spawn(dispatcher.run());
    sleep(Duration::from_secs(60)).await;

    // Retries are spread at random, so look both while a link is down and while one is up.
    let mut phases = Vec::new();
    for _ in 0..200 {
        sleep(Duration::from_millis(100)).await;
        let status = handle.status();
        assert_eq!(status.reason.unwrap().message(), "its exchange cannot be declared");
        assert_eq!((status.published, store.progress()), (7, Progress::Live(after(7))));
        phases.push(status.phase);
    }
    assert!(phases.contains(&Phase::Connecting) && phases.contains(&Phase::Stalled));
}

#[tokio::test(start_paused = true)]
async fn after_an_outage_a_broker_is_called_silent_only_if_it_is() {
    for silent in [false, true] {
        let at = Instant::now() + Duration::from_secs(20);
        let dispatcher = feed(10, Mood::Returns { at, silent }, &Plain::default());
        let (handle, events) = (dispatcher.handle(), dispatcher.handle().events());
        tokio::spawn(dispatcher.run());
        sleep(Duration::from_secs(35)).await;
        let status = handle.status();
        handle.stop();

        let blames = |why: &Fault| why.message().contains("stopped confirming");
        let mut reports = all(events).await;
        reports.retain(|event| matches!(event, Ok(Event::Error(why)) if blames(why)));
        assert!(status.reconnects > 0);
        assert_eq!(reports.len(), usize::from(silent));
        assert_eq!(status.reason.as_ref().is_some_and(blames), silent);
        assert_eq!(status.published, if silent { 0 } else { 10 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_never_reads_stalls_nothing_and_is_told_what_it_missed() {
    let dispatcher = feed(10_000, Mood::Confirms, &Plain::default());
    let (handle, events) = (dispatcher.handle(), dispatcher.handle().events());
    dispatcher.run().await.unwrap();

    assert_eq!(handle.status().published, 10_000);
    let events = all(events).await;
    let Err(Missed(missed)) = events[0] else { panic!("nothing was missed") };
    assert_eq!(missed as usize + events.len() - 1, 10_000 + 2);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_feed_that_has_used_up_the_budget_stops_no_other_and_still_stops_in_time() {
    let (budget, store) = (Budget::new(100_000), Plain::default());
    let stalled = feed(10_000, Mood::Silent, &store).budget(budget.clone());
    let handle = stalled.handle();
    let running = tokio::spawn(stalled.run());
    sleep(Duration::from_secs(10)).await;
    assert_eq!(handle.status().phase, Phase::Stalled);
    assert!((50..150).contains(&handle.status().in_flight), "{:?}", handle.status());

    let other = Plain::default();
    feed(1000, Mood::Confirms, &other).budget(budget).run().await.unwrap();
    assert_eq!(other.progress(), Progress::Live(after(1000)));

    let asked = Instant::now();
    handle.stop();
    running.await.unwrap().unwrap();
    assert!(asked.elapsed() < Duration::from_secs(9));
    assert_eq!(store.progress(), Progress::Live(after(0)));
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_panics_halts_its_feed_with_nothing_lost() {
    let store = Plain::default();
    let dispatcher = feed(5, Mood::Panics, &store);
    let handle = dispatcher.handle();
    assert!(dispatcher.run().await.unwrap_err().message().contains("a bug in an adapter"));
    assert_eq!(
        (handle.status().phase, store.progress()),
        (Phase::Halted, Progress::Live(after(0)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_before_the_run_is_kept_and_a_dropped_feed_ends_its_events() {
    let dispatcher = feed(5, Mood::Confirms, &Plain::default());
    let handle = dispatcher.handle();
    handle.stop();
    dispatcher.run().await.unwrap();
    assert_eq!(handle.status().published, 0);

    let handle = feed(5, Mood::Confirms, &Plain::default()).handle();
    assert_eq!((handle.status().phase, handle.events().next().await), (Phase::Stopped, None));
}
