//! Runs the service.

use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{Config, Error, FeedMetrics, Http, Signals};
use dispatcher_query_runtime::service::{Handle, Status};

use crate::metrics::QueryMetrics;

pub(crate) async fn serve(config: &Config) -> Result<(), Error> {
    let service = crate::config::service(config)?;
    let listen = config.section("http").get("listen")?;
    let mut signals = Signals::listen()?;
    tracing::info!("queryd {}", env!("CARGO_PKG_VERSION"));
    let handle = service.handle();
    if let Some(address) = &listen {
        answer(Http::bind(address).await?, handle.clone());
    }
    tokio::spawn(async move {
        let signal = signals.stop_requested().await;
        tracing::info!("stopping on {signal}");
        handle.stop();
    });
    Ok(Box::pin(service.run()).await?)
}

/// What keeps it from being ready, a line each.
pub(crate) fn not_ready(status: &Status) -> Vec<String> {
    let feeds = status.feeds.iter().filter_map(|(database, feed)| {
        dispatcher_daemon::not_ready(
            &format!("the feed of {database:?}"),
            feed.phase,
            feed.reason.as_ref(),
        )
    });
    dispatcher_daemon::not_ready("queryd", status.phase, status.reason.as_ref())
        .into_iter()
        .chain(feeds)
        .collect()
}

fn answer(http: Http, handle: Handle) {
    let (mut metrics, feeds) = (Registry::default(), handle.clone());
    metrics.register_collector(Box::new(QueryMetrics(handle.clone())));
    metrics.register_collector(Box::new(FeedMetrics(move || feeds.status().feeds)));
    tokio::spawn(http.serve(metrics, move || not_ready(&handle.status())));
}
