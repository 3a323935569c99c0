//! `queryd remove`.

use dispatcher_config::Config;
use dispatcher_core::Fault;
use dispatcher_daemon::report;
use dispatcher_mongo_link::MongoLink;

pub(crate) async fn remove(config: &Config, name: &str) -> Result<(), Fault> {
    let mongo = MongoLink::from_config(config)?;
    let removal = crate::config::registry(config)?.remove(&mongo, name).await?;
    let queries = match removal.queries {
        0 => {
            return Err(Fault::fatal(format!("no query has the name {name:?}"))
                .with_fix("run `queryd list` to see the names"));
        }
        1 => "1 query".to_owned(),
        several => format!("{several} queries"),
    };
    report::print(&match removal.is_done {
        true => format!("removed {queries}\n"),
        false => {
            format!("no instance has answered; {queries} will be removed when one is active\n")
        }
    })
}
