//! The servers and the output that the demo's scenes share.

use dispatcher_testkit::{Feed, Mongo, Rabbit};

/// What the scenes play on. Each makes its own database and exchange, and stops what it started.
pub(crate) struct Stage {
    pub(crate) mongo: Mongo,
    pub(crate) rabbit: Rabbit,
    pub(super) dispatcherd: std::path::PathBuf,
}

impl Stage {
    /// A feed from the database `name` to the exchange `<name>.commits`, with a queue on it.
    pub(crate) async fn feed(&self, name: &str) -> Feed {
        Feed::named(&self.dispatcherd, &self.mongo, &self.rabbit, name).await
    }
}

/// Opens a scene.
pub(crate) fn heading(text: &str) {
    println!("\n== {text}");
}
