//! Servers that speak MongoDB's protocol and are another product, or an old version. None can be run
//! here, so a mock on loopback gives the fields by which each is recognised.

use bson::{Document, Timestamp, doc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::program::{run, shared_feed};

const OP_MSG: i32 = 2013;
const TIME: Timestamp = Timestamp { time: 1, increment: 1 };

/// Serves `fields` in each reply, and gives its address.
async fn mock(fields: Document) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket, fields.clone()));
        }
    });
    address
}

async fn serve(mut socket: TcpStream, fields: Document) -> std::io::Result<()> {
    loop {
        let mut request = vec![0; socket.read_u32_le().await? as usize - 4];
        socket.read_exact(&mut request).await?;
        // The request's id, two more numbers, the flags and the kind of section come first.
        let command = Document::from_reader(&request[17..]).unwrap();
        let mut reply = doc! {
            "ok": 1.0, "ismaster": true, "minWireVersion": 0, "maxWireVersion": 21,
            "maxBsonObjectSize": 16 << 20, "maxMessageSizeBytes": 48_000_000,
            "maxWriteBatchSize": 1000, "logicalSessionTimeoutMinutes": 30,
            "cursor": { "id": 0_i64, "ns": "a.b", "firstBatch": [] },
        };
        // The driver's own monitoring has no session. It must never learn a host's name.
        if command.contains_key("lsid") {
            reply.extend(fields.clone());
        }
        let body = reply.to_vec().unwrap();
        let length = (21 + body.len() as i32).to_le_bytes();
        let message = [&length[..], &[0; 4], &request[..4], &OP_MSG.to_le_bytes(), &[0; 5], &body];
        socket.write_all(&message.concat()).await?;
    }
}

/// Starts a mock of each product, and gives its URI with what must be said of it.
async fn other_products() -> Vec<(String, String)> {
    let member = |host: &str| doc! { "setName": "rs0", "hosts": [host], "operationTime": TIME };
    let vcore = doc! { "msg": "isdbgrid", "internal": { "documentdb_versions": ["1.0-0"] } };
    let mut mocks = Vec::new();
    for (fields, product) in [
        (member("mock.docdb.amazonaws.com:27017"), "Amazon DocumentDB"),
        (member("mock.mongo.cosmos.azure.com:10255"), "Azure Cosmos DB for MongoDB (RU)"),
        (vcore, "Azure DocumentDB"),
        (doc! { "ferretdb": { "version": "v2.0.0" } }, "FerretDB"),
        (doc! { "msg": "isdbgrid" }, "a product that only emulates MongoDB"),
    ] {
        let address = mock(fields).await;
        mocks.push((uri(&address), format!("the server {address} is {product}")));
    }
    mocks
}

fn uri(address: &str) -> String {
    format!("mongodb://{address}/?directConnection=true")
}

#[tokio::test]
async fn the_commands_refuse_another_product_by_name() {
    let (mut feed, _) = shared_feed().await;
    for (uri, refusal) in other_products().await {
        for command in ["check", "replay", "status"] {
            run(feed.set("mongodb.uri", &*uri), &[command]).await.assert(1, &[&refusal]);
        }
    }
}

/// The checkpoint is in a file, since the mock can keep none.
#[cfg(feature = "store-file")]
#[tokio::test]
async fn a_feed_halts_on_another_product_and_on_an_old_cluster() {
    let (mut feed, _) = shared_feed().await;
    let folder = dispatcher_testkit::Scratch::new("checkpoint");
    feed.set("feed.checkpoint_file", folder.write("other", "").with_file_name("state").to_str());
    let old_router = doc! { "msg": "isdbgrid", "maxWireVersion": 13, "operationTime": TIME };
    let old = (uri(&mock(old_router).await), "upgrade the cluster to MongoDB 6.0".to_owned());

    for (uri, refusal) in other_products().await.into_iter().chain([old]) {
        run(feed.set("mongodb.uri", uri), &[]).await.assert(1, &[&refusal]);
    }
}
