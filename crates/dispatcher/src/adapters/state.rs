//! The table `[state]`.

use dispatcher_config::{Config, Keys};
use dispatcher_core::Fault;
use dispatcher_mongo_link::MongoLink;
#[cfg(feature = "store-mongo")]
pub(crate) use dispatcher_store_mongo::CentralState;

/// MongoDB's own databases.
pub(crate) const RESERVED_DATABASES: [&str; 3] = ["admin", "config", "local"];

/// A build without the store has no such value.
#[cfg(not(feature = "store-mongo"))]
#[derive(Clone, Debug)]
pub(crate) enum CentralState {}

#[cfg(not(feature = "store-mongo"))]
impl CentralState {
    pub(crate) fn database(&self) -> &str {
        match *self {}
    }
}

#[derive(serde::Deserialize)]
pub(crate) struct StateKeys {
    pub(crate) database: Option<String>,
}

impl Keys for StateKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[(
        "database",
        "One database for the checkpoints, leases and quarantine records of all feeds. Discovery needs it. Unset, each feed keeps them in its own database.",
    )];
}

impl StateKeys {
    pub(crate) fn open(
        self,
        config: &Config,
        link: &MongoLink,
    ) -> Result<Option<CentralState>, Fault> {
        let (section, Some(database)) = (config.section("state"), self.database) else {
            return Ok(None);
        };
        if RESERVED_DATABASES.contains(&&*database) {
            let refusal = section.invalid("database", "that database is MongoDB's own");
            return Err(refusal.with_fix("name a new database, such as \"dispatcher\""));
        }
        #[cfg(feature = "store-mongo")]
        return Ok(Some(CentralState::new(link, database)));
        #[cfg(not(feature = "store-mongo"))]
        Err(super::features::missing_feature(&section, "database", "store-mongo"))
    }
}
