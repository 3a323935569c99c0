//! Atlas's own replies, from a mock, since a fail point cannot choose an error's text.

use std::sync::Arc;

use bson::{Document, doc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::MongoLink;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::connecting::{assert_says, read_at};

type Answer = dyn Fn(&Document) -> Document + Send + Sync;

/// Starts a server that answers the handshake itself, and gives its address.
async fn mock(answer: impl Fn(&Document) -> Document + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, answer) = (listener.local_addr().unwrap(), Arc::new(answer));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket, answer.clone()));
        }
    });
    address.to_string()
}

/// Each message is an `OP_MSG`: four numbers, the flags, a section's kind and a document.
async fn serve(mut socket: TcpStream, answer: Arc<Answer>) -> std::io::Result<()> {
    loop {
        let mut request = vec![0; socket.read_u32_le().await? as usize - 4];
        socket.read_exact(&mut request).await?;
        let command = Document::from_reader(&request[17..]).unwrap();
        let reply = match command.keys().next().unwrap().as_str() {
            "isMaster" | "hello" => doc! {
                "ok": 1, "ismaster": true, "minWireVersion": 0, "maxWireVersion": 25,
                "maxBsonObjectSize": 16 << 20, "maxMessageSizeBytes": 48_000_000,
                "maxWriteBatchSize": 100_000,
            },
            _ => answer(&command),
        };
        let body = reply.to_vec().unwrap();
        let (length, operation) = ((21 + body.len() as u32).to_le_bytes(), 2013_u32.to_le_bytes());
        let parts: [&[u8]; 6] = [&length, &[0; 4], &request[..4], &operation, &[0; 5], &body];
        socket.write_all(&parts.concat()).await?;
    }
}

async fn failing_with(message: &'static str) -> String {
    mock(move |_| doc! { "ok": 0, "code": 8000, "codeName": "AtlasError", "errmsg": message }).await
}

#[tokio::test]
async fn a_missing_privilege_is_told_from_atlas_other_errors() {
    let (fatal, transient) = (FaultClass::Fatal, FaultClass::Transient);
    let grant = "grant the MongoDB user find on shop.orders";
    for (message, class, words, is_refusal) in [
        ("user is not allowed to do action [find] on [shop.orders]", fatal, grant, true),
        ("not authorized on shop to execute command { find: \"hunter\" }", fatal, grant, true),
        ("CMD_NOT_ALLOWED: find", transient, "CMD_NOT_ALLOWED", true),
        ("you are over your space quota, using 513 MB of 512 MB", transient, "larger tier", false),
        ("bad auth : Authentication failed.", transient, "check the user name", false),
    ] {
        let uri = format!("mongodb://{}/", failing_with(message).await);
        assert_says(read_at(&uri).await, class, words);
        let link = MongoLink::from_uri(&uri).unwrap();
        let error = link.probe("ping", "admin", doc! { "ping": 1 }).await.unwrap_err();
        assert_eq!(error.is_refusal(), is_refusal, "{message}");
        assert_eq!(error.code() == Some(13), class == fatal, "{message}");
        assert_eq!(Fault::from(error).summary().contains("privilege"), class == fatal, "{message}");
    }

    let address = failing_with("bad auth : authentication failed").await;
    let login = read_at(&format!("mongodb://app:hunter2@{address}/")).await;
    assert_says(login, transient, "check the user name");
}

/// With a key in the URI the driver only signs, and asks no other host for anything.
#[cfg(feature = "aws-auth")]
#[tokio::test]
async fn the_aws_login_sends_a_request_signed_with_the_key_in_the_uri() {
    let binary = |bytes| bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes };
    let signed = Arc::new(std::sync::OnceLock::new());
    let seen = Arc::clone(&signed);
    let address = mock(move |command| {
        let Ok(payload) = command.get_binary_generic("payload") else { return doc! { "ok": 1 } };
        let payload = Document::from_reader(&payload[..]).unwrap();
        let is_first = command.contains_key("saslStart");
        let reply = if is_first {
            doc! { "s": binary(payload.get_binary_generic("r").unwrap().repeat(2)), "h": "localhost" }
        } else {
            seen.get_or_init(|| payload);
            doc! {}
        };
        let payload = binary(reply.to_vec().unwrap());
        doc! { "ok": 1, "conversationId": 1, "done": !is_first, "payload": payload }
    });
    let options = "authMechanism=MONGODB-AWS&authMechanismProperties=AWS_SESSION_TOKEN:a%2Bb";
    let uri = format!("mongodb://KEYID:hunter2@{}/?{options}", address.await);
    let link = MongoLink::from_uri(&uri).unwrap();
    link.probe("ping", "admin", doc! { "ping": 1 }).await.unwrap();

    let signed = signed.get().unwrap();
    assert!(signed.get_str("a").unwrap().starts_with("AWS4-HMAC-SHA256 Credential=KEYID/"));
    assert_eq!(signed.get_str("t").unwrap(), "a+b");
}
