//! A live query: `queryd watch` follows the open orders.

use std::process::Command;

use anyhow::{Result, ensure};
use bson::doc;
use dispatcher_testkit::{Process, QuerySite, eventually};

use super::stage::{Stage, heading};

pub(super) async fn play(stage: &Stage) -> Result<()> {
    heading("queryd pushes a query's result whenever it changes");
    let site = QuerySite::named(&stage.queryd, &stage.mongo, &stage.rabbit, "store").await;
    let (daemon, orders) = (site.start().await, site.collection("orders"));
    let (filter, sort) = (r#"{"status":"open"}"#, r#"{"total":-1}"#);
    println!("$ queryd watch store.orders '{filter}' --sort '{sort}'");
    let mut command = Command::new(&stage.queryd);
    command.env_clear().args(["watch", "store.orders", filter, "--sort", sort]);
    let watch = Process::spawn(command.arg("--config").arg(daemon.config_file()));
    let show = async |line: usize| {
        let printed = async || watch.stdout().lines().nth(line).map(String::from);
        println!("result    {}", eventually("the next result", printed).await);
    };
    show(0).await;

    for (id, total) in [(1, 20), (2, 75)] {
        orders.insert_one(doc! { "_id": id, "status": "open", "total": total }).await?;
        println!("wrote     order {id} is open, for {total}");
        show(id as usize).await;
    }
    orders.update_one(doc! { "_id": 2 }, doc! { "$set": { "status": "paid" } }).await?;
    println!("wrote     order 2 is paid");
    show(3).await;

    ensure!(watch.terminate().await.success(), "queryd watch failed:\n{}", watch.output());
    ensure!(daemon.terminate().await.success(), "queryd failed:\n{}", daemon.output());
    Ok(())
}
