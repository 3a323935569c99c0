//! Publishes stored commits beside a feed, under the feed's rules and without its checkpoint.

use std::io::Write;
use std::time::Duration;

use dispatcher_core::{
    Fault, OnUnroutable, RecordRef, ResumeState, Settings, Start, Status, Store,
};
use dispatcher_daemon::{Error, Signals, report};
use dispatcher_mongo_history::HistorySource;
use dispatcher_runtime::Dispatcher;

use super::of_feed;
use crate::adapters::{AnyPublisher, Presence, Target, encoder};
use crate::config::{Feed, Setup};

pub(super) struct Resender<'a> {
    setup: &'a Setup,
    feed: &'a Feed,
    target: Target<'a>,
    signals: Signals,
    pub(super) settings: Settings,
    /// A header to set on every message.
    pub(super) mark: Option<&'static str>,
}

pub(super) struct Sent {
    /// Its `published` counts only the messages that reached a queue.
    pub(super) status: Status,
    pub(super) ending: Ending,
}

pub(super) enum Ending {
    Finished,
    Halted(Fault),
    Interrupted(Error),
}

impl<'a> Resender<'a> {
    /// Tries the broker first: a feed would wait for it for ever, and an operator should be told.
    pub(super) async fn new(
        setup: &'a Setup,
        feed: &'a Feed,
        target: Target<'a>,
    ) -> Result<Self, Error> {
        let probe = AnyPublisher::new(setup, feed, &target)?.probe().await;
        let (_, presence) = probe.map_err(|fault| of_feed(&feed.name, &fault))?;
        let needed = match (&target, feed.exchange()) {
            (Target::Exchange(name), _) => Some(("exchange", *name)),
            (Target::Queue(name), _) => Some(("queue", *name)),
            (_, Some(own)) if !own.declare => Some(("exchange", &*own.name)),
            _ => None,
        };
        match (presence, needed) {
            (Presence::Missing, Some((kind, name))) => {
                return Err(Error::failure(format!("the {kind} {name:?} does not exist"))
                    .with_fix("create it, or check its name and the vhost"));
            }
            (Presence::Unfit(why), _) => return Err(of_feed(&feed.name, &why)),
            _ => {}
        }
        let mut settings = feed.settings.clone();
        settings.start = Start::Now;
        if matches!(target, Target::Queue(_)) {
            settings.on_unroutable = OnUnroutable::Warn;
        }
        Ok(Self { setup, feed, target, signals: Signals::listen()?, settings, mark: None })
    }

    /// Runs until `source` ends or a signal comes, showing `watch` the progress.
    pub(super) async fn send(
        &mut self,
        source: HistorySource,
        mut watch: impl FnMut(&Status),
    ) -> Result<Sent, Error> {
        let publisher = AnyPublisher::new(self.setup, self.feed, &self.target)?;
        let dispatcher = Dispatcher::new(source, publisher, NoStore, encoder(self.feed, self.mark));
        let dispatcher = dispatcher.name(&*self.feed.name).settings(self.settings.clone());
        let handle = dispatcher.handle();
        let mut run = std::pin::pin!(dispatcher.run());
        let mut ticks = tokio::time::interval(Duration::from_millis(100));
        let mut signal = None;
        let result = loop {
            tokio::select! {
                result = &mut run => break result,
                name = self.signals.stop_requested() => {
                    signal = Some(name);
                    handle.stop();
                }
                _ = ticks.tick() => watch(&handle.status()),
            }
        };
        let ending = match (result, signal) {
            (_, Some(name)) => Ending::Interrupted(Error::failure(format!("stopped by {name}"))),
            (Err(fault), None) => Ending::Halted(fault),
            (Ok(()), None) => Ending::Finished,
        };
        let mut status = handle.status();
        // A held message is counted at each attempt, and is never given up.
        if self.settings.on_unroutable == OnUnroutable::Hold {
            status.unroutable = 0;
        }
        status.published -= status.unroutable.min(status.published);
        Ok(Sent { status, ending })
    }

    /// Prints a report where it cannot be taken for a message.
    pub(super) fn print(&self, text: &str) -> Result<(), Error> {
        if self.feed.exchange().is_some() {
            return report::print(text);
        }
        let _ = std::io::stderr().write_all(text.as_bytes());
        Ok(())
    }
}

/// Keeps nothing. The runtime logs and counts each poison record that is passed over.
struct NoStore;

impl Store for NoStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        Ok(None)
    }

    async fn save(&mut self, _: &ResumeState) -> Result<(), Fault> {
        Ok(())
    }

    async fn quarantine(&mut self, _: &RecordRef, _: &str) -> Result<(), Fault> {
        Ok(())
    }
}
