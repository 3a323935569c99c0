//! Runs the feeds.

use dispatcher::config::Config;
use dispatcher::{Fault, Feeds, Handle, Status};
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{FeedMetrics, Http, Signals};

use crate::cli::VERSION;

pub(crate) async fn run(config: &Config, feeds: &Feeds) -> Result<(), Fault> {
    feeds.validate_publishers()?;
    let mut signals = Signals::listen()?;
    tracing::info!(feeds = feeds.all().len(), "dispatcherd {}", *VERSION);
    let http = Http::bind(config).await?;
    let running = feeds.start()?;
    if let Some(http) = http {
        serve(http, running.handles().to_vec());
    }
    let stop = async {
        let signal = signals.stop_requested().await;
        tracing::info!("stopping on {signal}");
    };
    running.run_until(stop).await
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
