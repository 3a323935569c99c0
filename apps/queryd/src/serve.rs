//! Runs the service.

use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{Config, Error, FeedMetrics, Http, Signals};
use dispatcher_query_runtime::service::Handle;

use crate::metrics::{QueryMetrics, not_ready};

pub(crate) async fn serve(config: &Config) -> Result<(), Error> {
    let service = crate::config::service(config)?;
    let listen = config.section("http").get("listen")?;
    let mut signals = Signals::listen()?;
    tracing::info!("queryd {}", env!("CARGO_PKG_VERSION"));
    let handle = service.handle();
    if let Some(address) = &listen {
        serve_http(Http::bind(address).await?, handle.clone());
    }
    tokio::spawn(async move {
        let signal = signals.stop_requested().await;
        tracing::info!("stopping on {signal}");
        handle.stop();
    });
    Ok(Box::pin(service.run()).await?)
}

fn serve_http(http: Http, handle: Handle) {
    let (mut metrics, feeds) = (Registry::default(), handle.clone());
    metrics.register_collector(Box::new(QueryMetrics(handle.clone())));
    metrics.register_collector(Box::new(FeedMetrics(move || feeds.status().feeds)));
    tokio::spawn(http.serve(metrics, move || not_ready(&handle.status())));
}
