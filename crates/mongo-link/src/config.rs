//! The table `[mongodb]`.

use std::path::PathBuf;

use dispatcher_config::{Config, Keys, Layers, Section};
use dispatcher_core::Fault;

use crate::MongoLink;

#[derive(serde::Deserialize)]
struct ServerKeys {
    uri: Option<String>,
    uri_file: Option<PathBuf>,
}

impl Keys for ServerKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("uri", "The connection string of a MongoDB replica set or sharded cluster."),
        (
            "uri_file",
            "A file that holds the connection string, in place of uri. It is read again after a failed login.",
        ),
    ];
}

impl MongoLink {
    /// Declares the keys that [`from_config`](Self::from_config) reads.
    pub fn declare(layers: Layers) -> Layers {
        layers.table::<ServerKeys>("mongodb")
    }

    /// Reads `[mongodb]`. It opens no connection.
    pub fn from_config(config: &Config) -> Result<Self, Fault> {
        let section = config.section("mongodb");
        let ServerKeys { uri, uri_file } = section.read()?;
        let key = section.either("uri", "uri_file")?;
        let link = match uri_file.filter(|_| key == "uri_file") {
            Some(path) => Self::from_uri_file(path),
            None => Self::from_uri(&uri.unwrap_or_default()),
        };
        link.map_err(|why| section.refused(key, why))
    }

    /// Refuses a `name`, the value of `key`, that no collection can have.
    pub fn check_collection_name(section: &Section, key: &str, name: &str) -> Result<(), Fault> {
        if name.len() > 255 || name.contains(['$', '\0']) {
            return Err(section.invalid(key, "a collection's name has at most 255 bytes, and no $"));
        }
        Ok(())
    }
}
