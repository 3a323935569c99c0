//! Runs the service.

use dispatcher_config::Config;
use dispatcher_core::Fault;
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{FeedMetrics, Http, Signals};

use crate::metrics::{QueryMetrics, not_ready};

pub(crate) async fn serve(config: &Config) -> Result<(), Fault> {
    let service = crate::config::service(config)?;
    let mut signals = Signals::listen()?;
    tracing::info!("queryd {}", env!("CARGO_PKG_VERSION"));
    let handle = service.handle();
    if let Some(http) = Http::bind(config).await? {
        let (mut metrics, feeds, health) = (Registry::default(), handle.clone(), handle.clone());
        metrics.register_collector(Box::new(QueryMetrics(handle.clone())));
        metrics.register_collector(Box::new(FeedMetrics(move || feeds.status().feeds)));
        tokio::spawn(http.serve(metrics, move || not_ready(&health.status())));
    }
    tokio::spawn(async move {
        let signal = signals.stop_requested().await;
        tracing::info!("stopping on {signal}");
        handle.stop();
    });
    Box::pin(service.run()).await
}
