//! Runs the feeds.

use std::collections::HashMap;

use dispatcher_core::Status;
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{Error, FeedMetrics, Http, Signals};
use dispatcher_runtime::{Budget, Dispatcher, Handle};
use tokio::task::JoinSet;

use crate::adapters::{AnyPublisher, AnySource, AnyStore, Target, encoder};
use crate::config::Setup;

pub(super) async fn run(setup: &Setup) -> Result<(), Error> {
    setup.require_broker()?;
    let mut signals = Signals::listen()?;
    tracing::info!(feeds = setup.feeds.len(), "dispatcherd {}", crate::features::version());
    let http = match &setup.listen {
        Some(address) => Some(Http::bind(address).await?),
        None => None,
    };

    let budget = Budget::new(setup.budget.0.get());
    let (mut running, mut names, mut handles) = (JoinSet::new(), HashMap::new(), Vec::new());
    for feed in &setup.feeds {
        let dispatcher = Dispatcher::new(
            AnySource::new(&setup.mongo, feed)?,
            AnyPublisher::new(setup, feed, &Target::Feed)?,
            AnyStore::new(&setup.mongo, feed)?,
            encoder(feed, None),
        );
        let dispatcher =
            dispatcher.name(&*feed.name).settings(feed.settings.clone()).budget(budget.clone());
        handles.push((feed.name.clone(), dispatcher.handle()));
        names.insert(running.spawn(dispatcher.run()).id(), &feed.name);
    }
    if let Some(http) = http {
        serve(http, handles.clone());
    }

    let mut stopping = false;
    let (mut last_halt, mut crashed) = (None, None);
    loop {
        tokio::select! {
            signal = signals.stop_requested(), if !stopping => {
                tracing::info!("stopping on {signal}");
                handles.iter().for_each(|(_, handle)| handle.stop());
                // The status tells how this stop goes; earlier halts have had their report.
                (stopping, last_halt) = (true, None);
            }
            ended = running.join_next_with_id() => match ended {
                Some(Ok((_, Ok(())))) => {}
                Some(Ok((id, Err(fault)))) => last_halt = Some(super::of_feed(names[&id], &fault)),
                // A bug. Only a restart gets the feed going again, and the lease makes that safe.
                Some(Err(crash)) => {
                    let name = names[&crash.id()];
                    crashed = Some(Error::failure(format!("feed {name:?} crashed: {crash}")));
                    handles.iter().for_each(|(_, handle)| handle.stop());
                }
                None => return crashed.or(last_halt).map_or(Ok(()), Err),
            },
        }
    }
}

fn serve(http: Http, feeds: Vec<(String, Handle)>) {
    let statuses =
        move || feeds.iter().map(|(name, feed)| (name.clone(), feed.status())).collect::<Vec<_>>();
    let mut metrics = Registry::default();
    metrics.register_collector(Box::new(FeedMetrics(statuses.clone())));
    tokio::spawn(http.serve(metrics, move || statuses().iter().filter_map(not_ready).collect()));
}

fn not_ready((name, status): &(String, Status)) -> Option<String> {
    dispatcher_daemon::not_ready(&format!("feed {name:?}"), status.phase, status.reason.as_ref())
}
