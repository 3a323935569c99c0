//! Runs the feeds.

use dispatcher::{Fault, Fleet};
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{FeedMetrics, Http, Signals, raise_open_files_limit};
use tracing::Level;

use crate::cli::{Flags, VERSION};
use crate::config;
use crate::reload::Reloader;

/// Discovery and a reload can add feeds, and each feed with a RabbitMQ stream has its own connections.
const OPEN_FILES: usize = 65_536;

pub(crate) async fn run(flags: &Flags) -> Result<(), Fault> {
    let config = config::read(flags, Level::INFO)?;
    let feeds = config::feeds(&config, flags)?;
    feeds.validate_publishers()?;
    let mut signals = Signals::listen()?;
    let reloader = Reloader::new(flags, &config, feeds.watches_config())?;
    tracing::info!(feeds = feeds.all().len(), "dispatcherd {}", *VERSION);
    raise_open_files_limit(feeds.most_open_files(), OPEN_FILES);
    let http = Http::bind(&config).await?;
    let running = feeds.start()?;
    if let Some(http) = http {
        serve(http, running.fleet(), &reloader);
    }
    let reloads = reloader.run(running.fleet());
    let stop = async {
        tokio::select! {
            signal = signals.stop_requested() => tracing::info!("stopping on {signal}"),
            never = reloads => match never {},
        }
    };
    running.run_until(stop).await
}

fn serve(http: Http, fleet: Fleet, reloader: &Reloader) {
    let (mut metrics, measured, probed) = (Registry::default(), fleet.clone(), fleet.clone());
    metrics.register_collector(Box::new(FeedMetrics(move || measured.statuses())));
    reloader.register(&mut metrics);
    let http = http.with_instance_probe(move || {
        let fleet = probed.clone();
        async move { fleet.problems().await.into_iter().map(instance_not_ready).collect() }
    });
    tokio::spawn(http.serve(metrics, move || not_ready(&fleet)));
}

fn not_ready(fleet: &Fleet) -> Vec<String> {
    let feeds = fleet.statuses().into_iter().filter_map(|(name, status)| {
        dispatcher_daemon::not_ready(
            &format!("feed {name:?}"),
            status.phase,
            status.reason.as_ref(),
        )
    });
    let starting =
        fleet.is_starting().then(|| instance_not_ready("it has yet to read the central state"));
    starting.into_iter().chain(feeds).collect()
}

fn instance_not_ready(problem: &str) -> String {
    format!("the instance is not ready: {problem}")
}
