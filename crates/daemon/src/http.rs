//! `/healthz`, `/readyz` and `/metrics`.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::serve::Listener;
use dispatcher_config::{Config, Keys, Scalar};
use dispatcher_core::{Fault, Phase};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

use crate::text::{mask_words, one_line};

/// Clients that connect and say nothing must not use up the sockets that delivery needs.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(30);

/// The keys of `[http]`.
#[derive(Debug, Deserialize)]
pub struct HttpConfig {
    listen: Option<Address>,
}

impl Keys for HttpConfig {
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "listen",
        "Where to serve /healthz, /readyz and /metrics, such as \"127.0.0.1:9464\". Unset, no port is opened.",
    )];
}

/// `host:port`, or `:port` for every IPv4 address.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Scalar")]
struct Address(String);

impl TryFrom<Scalar> for Address {
    type Error = &'static str;

    fn try_from(Scalar(text): Scalar) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "it must be an address and a port, such as \"127.0.0.1:9464\"";
        let (host, port) = text.rsplit_once(':').ok_or(EXPECTED)?;
        let port: u16 = port.parse().map_err(|_| EXPECTED)?;
        let host = if host.is_empty() { "0.0.0.0" } else { host };
        let address = format!("{host}:{port}");
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        (is_name || address.parse::<SocketAddr>().is_ok()).then_some(Self(address)).ok_or(EXPECTED)
    }
}

/// A bound port that does not answer yet.
#[derive(Debug)]
pub struct Http(TcpListener, Router);

impl Http {
    /// Takes the port that `http.listen` names, if any, and logs which one it is.
    pub async fn bind(config: &Config) -> Result<Option<Self>, Fault> {
        let HttpConfig { listen: Some(Address(address)) } = config.section("http").read()? else {
            return Ok(None);
        };
        let failed = |error| {
            Fault::fatal(format!("cannot listen on {address}: {error}"))
                .with_fix("set http.listen to a free port on an address of this machine")
        };
        let listener = TcpListener::bind(&address).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        tracing::info!(%address, "serving /healthz, /readyz and /metrics");
        Ok(Some(Self(listener, Router::new())))
    }

    /// Adds `/readyz/instance`. `problems` lists what keeps the process itself from working.
    #[must_use]
    pub fn with_instance_probe<F: Future<Output = Vec<String>> + Send + 'static>(
        self,
        problems: impl Fn() -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let answer = move || {
            let problems = problems();
            async { readiness(problems.await) }
        };
        Self(self.0, self.1.route("/readyz/instance", get(answer)))
    }

    /// Answers for ever. `not_ready` lists what keeps the program from being ready, a line each.
    pub async fn serve(
        mut self,
        metrics: Registry,
        not_ready: impl Fn() -> Vec<String> + Send + Sync + 'static,
    ) {
        let service =
            TowerToHyperService::new(routes(Arc::new(metrics), Arc::new(not_ready)).merge(self.1));
        let mut open = VecDeque::<AbortHandle>::new();
        loop {
            let (socket, _) = Listener::accept(&mut self.0).await;
            open.retain(|connection| !connection.is_finished());
            // Dropping the oldest, not the newest, lets a probe through when many clients are idle.
            if open.len() >= MAX_CONNECTIONS
                && let Some(oldest) = open.pop_front()
            {
                oldest.abort();
            }
            let answer = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(32 << 10)
                .serve_connection(TokioIo::new(socket), service.clone());
            let connection = tokio::spawn(tokio::time::timeout(CONNECTION_TIME, answer));
            open.push_back(connection.abort_handle());
        }
    }
}

/// The line that `/readyz` has for `subject`, unless it is ready. Anyone may ask, so it gives the
/// kind of fault and leaves the rest to the log.
pub fn not_ready(subject: &str, phase: Phase, reason: Option<&Fault>) -> Option<String> {
    let kind = reason.map(|reason| format!(": {} (the log has more)", reason.summary()));
    (!phase.is_ready()).then(|| format!("{subject} is {phase}{}", kind.unwrap_or_default()))
}

fn readiness(reasons: Vec<String>) -> (StatusCode, String) {
    let lines = reasons.into_iter().map(|reason| one_line(&mask_words(&reason)) + "\n");
    match lines.collect::<String>() {
        none if none.is_empty() => (StatusCode::OK, "ready\n".to_owned()),
        reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons),
    }
}

fn routes(metrics: Arc<Registry>, not_ready: Arc<dyn Fn() -> Vec<String> + Send + Sync>) -> Router {
    let ready = move || std::future::ready(readiness(not_ready()));
    let scrape = move || {
        let mut text = String::new();
        let content_type = [(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)];
        std::future::ready(match prometheus_text::encode(&mut text, &metrics) {
            Ok(()) => Ok((content_type, text)),
            Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
        })
    };
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .fallback(async || (StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"))
}
