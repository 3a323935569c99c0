use dispatcher_testkit::{Proxy, eventually, in_time};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[tokio::test]
async fn each_fault_acts_and_is_counted() {
    let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::start(upstream.local_addr().unwrap().to_string());
    let mut client = TcpStream::connect(proxy.address()).await.unwrap();
    let (mut server, _) = upstream.accept().await.unwrap();

    client.write_all(b"kept").await.unwrap();
    eventually("forwarding", async || proxy.counts().forwarded == 4).await;
    proxy.swallow();
    client.write_all(b"lost").await.unwrap();
    eventually("swallowing", async || proxy.counts().swallowed == 4).await;
    proxy.heal();
    client.write_all(b"late").await.unwrap();
    eventually("silence after the hole", async || proxy.counts().swallowed == 8).await;

    proxy.refuse();
    proxy.cut();
    let mut seen = String::new();
    in_time("the cut", server.read_to_string(&mut seen)).await.unwrap();
    assert_eq!(seen, "kept");

    let _refused = TcpStream::connect(proxy.address()).await.unwrap();
    eventually("the counts", async || {
        let counts = proxy.counts();
        (counts.accepted, counts.refused, counts.cut, counts.open) == (1, 1, 1, 0)
    })
    .await;
}
