//! A broker's stream port, and its streams as a client of AMQP 0-9-1 reads them.

use url::Url;

use super::{Consumer, RABBITMQ_STREAM_URI_VARIABLE, Rabbit, via};
use crate::Proxy;

impl Rabbit {
    /// The first node's `rabbitmq-stream://` URI, with every right. The shared broker has one, and
    /// so has a broker that was started with [`streams`](crate::RabbitOptions::streams).
    pub fn stream_uri(&self) -> String {
        self.stream_uris().remove(0)
    }

    /// The stream URI of each node.
    pub fn stream_uris(&self) -> Vec<String> {
        assert!(
            self.has_streams(),
            "the broker has no stream port. Start it with `RabbitOptions::streams`, or for a broker \
             of your own, set {RABBITMQ_STREAM_URI_VARIABLE}. See docs/design/testing.md"
        );
        self.stream_uris.clone()
    }

    /// Whether its stream port is known.
    pub fn has_streams(&self) -> bool {
        !self.stream_uris.is_empty()
    }

    /// The first node's `rabbitmq-stream+tls://` URI, for a broker with streams and TLS.
    pub fn stream_tls_uri(&self) -> String {
        let port = self.deployment().stream_tls_ports.first().expect("streams and TLS");
        format!("rabbitmq-stream+tls://guest:guest@localhost:{port}/%2f")
    }

    /// The `host:port` of the first node's stream port.
    pub fn stream_address(&self) -> String {
        address(&self.stream_uri())
    }

    /// A new proxy for the first node's stream port. Connect with [`Self::stream_uri_via`].
    pub fn stream_proxy(&self) -> Proxy {
        Proxy::start(self.stream_address())
    }

    /// A new proxy for each node's stream port.
    pub fn stream_proxies(&self) -> Vec<Proxy> {
        self.stream_uris().iter().map(|uri| Proxy::start(address(uri))).collect()
    }

    /// A stream URI that goes through `proxy`.
    pub fn stream_uri_via(&self, proxy: &Proxy) -> String {
        via(&self.stream_uri(), proxy)
    }

    /// Starts to collect the messages of `stream`, from its first. It need not exist yet.
    pub fn read_stream(&self, stream: &str) -> Consumer {
        self.read_stream_from(stream, 0)
    }

    /// Starts to collect the messages of `stream`, from `offset` on.
    pub fn read_stream_from(&self, stream: &str, offset: i64) -> Consumer {
        Consumer::of_stream(self.uris(), stream, offset)
    }
}

fn address(uri: &str) -> String {
    let url = Url::parse(uri).expect("a stream URI");
    format!("{}:{}", url.host_str().expect("a host"), url.port().unwrap_or(5552))
}
