//! The tables `[rabbitmq]` and `[rabbitmq.tls]`.

use std::path::PathBuf;
use std::time::Duration;

use dispatcher_config::{Config, Keys, Layers};
use dispatcher_core::Fault;
use serde::Deserialize;

use crate::{Connector, Tls, protocol::Protocol};

#[derive(Deserialize)]
struct ServerKeys {
    uri: Option<Vec<String>>,
    uri_file: Option<PathBuf>,
    heartbeat: Option<Duration>,
}

#[derive(Deserialize)]
struct StreamKeys {
    stream_uri: Option<Vec<String>>,
    stream_uri_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct TlsKeys {
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
}

impl Keys for ServerKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "uri",
            "The URI of the RabbitMQ broker, or a list of a cluster's nodes, which are tried in turn.",
        ),
        (
            "uri_file",
            "A file with one URI a line, in place of uri. It is read again before each connection.",
        ),
        (
            "heartbeat",
            "A broker that is silent for two of these intervals counts as gone. Unset, it is the URI's, or 10s.",
        ),
    ];
}

impl Keys for StreamKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "stream_uri",
            "The rabbitmq-stream:// URI for publisher = \"stream\", or a list. Unset, it has the hosts and the login of uri, at port 5552, or 5551 with TLS.",
        ),
        (
            "stream_uri_file",
            "A file with one URI a line, in place of stream_uri. It is read again before each connection.",
        ),
    ];
}

impl Keys for TlsKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "ca_file",
            "The only certificate authorities to trust for TLS, in PEM. Unset, the system's are trusted.",
        ),
        ("cert_file", "A client certificate, in PEM."),
        ("key_file", "The client certificate's unencrypted key. Unset, it is read from cert_file."),
    ];
}

impl Connector {
    /// Declares the keys that [`from_config`](Self::from_config) reads.
    pub fn declare(layers: Layers) -> Layers {
        layers.table::<ServerKeys>("rabbitmq").table::<TlsKeys>("rabbitmq.tls")
    }

    /// Declares the keys that [`for_streams`](Self::for_streams) reads.
    pub fn declare_for_streams(layers: Layers) -> Layers {
        Self::declare(layers).table::<StreamKeys>("rabbitmq")
    }

    /// Reads `[rabbitmq]` and the TLS files. It opens no connection.
    pub fn from_config(config: &Config) -> Result<Self, Fault> {
        let ServerKeys { uri, uri_file, .. } = config.section("rabbitmq").read()?;
        Self::read(config, Protocol::Amqp, ("uri", uri), ("uri_file", uri_file))
    }

    /// Like [`from_config`](Self::from_config), for the stream URI. `None` if the config has none.
    pub fn for_streams(config: &Config) -> Result<Option<Self>, Fault> {
        let StreamKeys { stream_uri, stream_uri_file } = config.section("rabbitmq").read()?;
        let is_set = stream_uri.is_some() || stream_uri_file.is_some();
        let (uri, file) = (("stream_uri", stream_uri), ("stream_uri_file", stream_uri_file));
        is_set.then(|| Self::read(config, Protocol::Stream, uri, file)).transpose()
    }

    fn read(
        config: &Config,
        protocol: Protocol,
        (uri_key, uris): (&'static str, Option<Vec<String>>),
        (file_key, uri_file): (&'static str, Option<PathBuf>),
    ) -> Result<Self, Fault> {
        let uri_section = config.section("rabbitmq");
        let ServerKeys { heartbeat, .. } = uri_section.read()?;
        let key = uri_section.either(uri_key, file_key)?;
        let connector = match uri_file.filter(|_| key == file_key) {
            Some(path) => Self::of_uri_file(path, protocol),
            None => Self::of_uris(uris.iter().flatten().flat_map(|uri| split(uri)), protocol),
        };
        let connector = connector.map_err(|why| uri_section.refused(key, why))?;
        let connector = heartbeat.into_iter().fold(connector, Self::heartbeat);

        let section = config.section("rabbitmq.tls");
        let TlsKeys { ca_file, cert_file, key_file } = section.read()?;
        let (key, tls) = match (ca_file.map(|path| Tls::new().ca_file(path)), cert_file) {
            (trust, Some(cert)) => {
                let key = key_file.unwrap_or_else(|| cert.clone());
                ("cert_file", trust.unwrap_or_default().client_certificate(cert, key))
            }
            (_, None) if key_file.is_some() => return Err(section.missing("cert_file")),
            (Some(trust), None) => ("ca_file", trust),
            (None, None) => {
                let checked = connector.check_files_of_uris();
                return checked.map(|()| connector).map_err(|why| uri_section.refused(key, why));
            }
        };
        connector.tls(tls).map_err(|why| section.refused(key, why))
    }
}

/// A variable or a flag has no lists, so commas join its URIs. A password may hold one too.
fn split(mut text: &str) -> Vec<&str> {
    let begins_uri = |rest: &str| {
        let scheme = rest.trim_start().split_once("://").map(|(name, _)| name.to_lowercase());
        matches!(
            scheme.as_deref(),
            Some("amqp" | "amqps" | "rabbitmq-stream" | "rabbitmq-stream+tls")
        )
    };
    let mut uris = Vec::new();
    while let Some((at, _)) = text.match_indices(',').find(|(at, _)| begins_uri(&text[at + 1..])) {
        uris.push(text[..at].trim());
        text = &text[at + 1..];
    }
    uris.push(text.trim());
    uris
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_separate_uris_and_stay_in_passwords() {
        assert_eq!(
            split("amqp://a:x,y@one, amqps://two,amqp://three"),
            ["amqp://a:x,y@one", "amqps://two", "amqp://three"]
        );
    }
}
