//! The servers, the programs and the output that the demo's scenes share.

use std::path::PathBuf;

use anyhow::Result;
use dispatcher_testkit::{Feed, Mongo, MongoOptions, Node, Rabbit, RabbitOptions, tapeworm};

use crate::cargo;

/// What the scenes play on. Each makes its own database and exchange, and stops what it started.
pub(crate) struct Stage {
    pub(crate) mongo: Mongo,
    pub(crate) rabbit: Rabbit,
    pub(super) dispatcherd: PathBuf,
    pub(super) queryd: PathBuf,
    pub(super) projector: PathBuf,
    pub(super) tapeworm: Node,
}

impl Stage {
    /// Builds the programs while it fetches and starts the servers, so that no scene has to wait.
    pub(super) async fn prepare() -> Result<Self> {
        heading("Building the programs, and starting a MongoDB replica set and RabbitMQ");
        let targets = [("--bin", "dispatcherd"), ("--bin", "queryd"), ("--example", "projector")];
        let build = async { tokio::task::spawn_blocking(move || cargo::build(targets)).await? };
        let (mongo, rabbit) =
            (Mongo::start(MongoOptions::new()), Rabbit::start(RabbitOptions::new().streams()));
        let start = async { Ok(tokio::join!(mongo, rabbit, tapeworm())) };
        let ([dispatcherd, queryd, projector], (mongo, rabbit, tapeworm)) =
            tokio::try_join!(build, start)?;
        println!("MongoDB is on {}, RabbitMQ on {}", mongo.address(), rabbit.address());
        Ok(Self { mongo, rabbit, dispatcherd, queryd, projector, tapeworm })
    }

    /// A feed from the database `name` to the exchange `<name>.commits`, with a queue on it.
    pub(crate) async fn feed(&self, name: &str) -> Feed {
        Feed::named(&self.dispatcherd, &self.mongo, &self.rabbit, name).await
    }
}

/// Opens a scene.
pub(crate) fn heading(text: &str) {
    println!("\n== {text}");
}
