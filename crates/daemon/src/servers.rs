//! The `[mongodb]` and `[rabbitmq]` sections.

use dispatcher_mongo_link::MongoLink;

use crate::{Config, Error, Key, Secret};

/// The keys that [`Config::mongodb`] and `Config::rabbitmq` read.
pub fn server_keys() -> Vec<Key> {
    vec![
        Key::new("mongodb.uri").flag("--mongodb-uri").variable("MONGODB_URI"),
        Key::new("mongodb.uri_file"),
        Key::new("rabbitmq.uri").flag("--rabbitmq-uri").variable("RABBITMQ_URI"),
        Key::new("rabbitmq.uri_file"),
        Key::new("rabbitmq.heartbeat"),
        Key::new("rabbitmq.tls.ca_file"),
        Key::new("rabbitmq.tls.cert_file"),
        Key::new("rabbitmq.tls.key_file"),
    ]
}

impl Config {
    /// The way to MongoDB. It opens no connection.
    pub fn mongodb(&self) -> Result<MongoLink, Error> {
        let keys = self.section("mongodb");
        let (key, link) = match keys.secret("uri")? {
            Secret::Values(_) => ("uri", MongoLink::from_uri(&keys.require::<String>("uri")?)),
            Secret::File(path) => ("uri_file", MongoLink::from_uri_file(path)),
        };
        link.map_err(|fault| keys.refused(key, &fault))
    }
}

#[cfg(feature = "amqp")]
mod rabbitmq {
    use dispatcher_amqp_link::{Connector, Tls};
    use dispatcher_core::Fault;

    use crate::{Config, Error, Secret, Section};

    impl Config {
        /// The way to RabbitMQ. It reads the TLS files, and opens no connection.
        pub fn rabbitmq(&self) -> Result<Connector, Error> {
            let keys = self.section("rabbitmq");
            let (key, connector) = match keys.secret("uri")? {
                Secret::Values(values) => {
                    ("uri", Connector::from_uris(values.iter().flat_map(|value| split(value))))
                }
                Secret::File(path) => ("uri_file", Connector::from_uri_file(path)),
            };
            let mut connector = connector.map_err(|error| keys.refused(key, &fault(&error)))?;
            if let Some(interval) = keys.get("heartbeat")? {
                connector = connector.heartbeat(interval);
            }
            let Some((key, tls)) = tls(&keys)? else { return Ok(connector) };
            connector.tls(tls).map_err(|error| keys.refused(key, &fault(&error)))
        }
    }

    /// The settings, if there are any, with a key to blame for them.
    fn tls(keys: &Section) -> Result<Option<(&'static str, Tls)>, Error> {
        const CA: &str = "tls.ca_file";
        const CERT: &str = "tls.cert_file";
        const KEY: &str = "tls.key_file";
        let trust = keys.path(CA)?.map(|path| Tls::new().ca_file(path));
        match (keys.path(CERT)?, keys.path(KEY)?) {
            (None, None) => Ok(trust.map(|tls| (CA, tls))),
            (None, Some(_)) => Err(keys.missing(CERT)),
            (Some(cert), key) => {
                let key = key.unwrap_or_else(|| cert.clone());
                Ok(Some((CERT, trust.unwrap_or_default().client_certificate(cert, key))))
            }
        }
    }

    /// A variable or a flag has no lists, so commas join its URIs. A password may hold one too.
    fn split(mut text: &str) -> Vec<&str> {
        let begins_uri = |rest: &str| {
            let scheme = rest.trim_start().split_once("://").map(|(name, _)| name.to_lowercase());
            matches!(scheme.as_deref(), Some("amqp" | "amqps"))
        };
        let mut uris = Vec::new();
        while let Some((at, _)) =
            text.match_indices(',').find(|(at, _)| begins_uri(&text[at + 1..]))
        {
            uris.push(text[..at].trim());
            text = &text[at + 1..];
        }
        uris.push(text.trim());
        uris
    }

    fn fault(error: &dispatcher_amqp_link::Error) -> Fault {
        error.fix().into_iter().fold(Fault::fatal(error.message()), Fault::with_fix)
    }

    #[test]
    fn commas_part_uris_and_stay_in_passwords() {
        assert_eq!(
            split("amqp://a:x,y@one, amqps://two,amqp://three"),
            ["amqp://a:x,y@one", "amqps://two", "amqp://three"]
        );
    }
}
