//! A loopback relay that repairs frames before amqprs reads them.
//!
//! amqprs ends its connection at text that is not UTF-8, and accepts no stream but its own socket.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::repair::repair;

/// RabbitMQ's default `frame_max` is 128 KiB.
const MAX_FRAME: u32 = 128 << 20;
/// The frame with which a client logs in holds its properties and its password or token.
const MAX_LOGIN_FRAME: u32 = 1 << 20;

/// A connection to the broker, with or without TLS.
/// A connected socket, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Returns the address at which one client can reach `broker`, within `limit`.
///
/// The client's login frame must contain `secret`. Otherwise another program on this machine could
/// connect first, and log in with our client certificate.
pub(crate) async fn start(
    broker: Box<dyn Stream>,
    secret: String,
    limit: Duration,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (client, _) = timeout(limit, listener.accept()).await??;
        drop(listener);
        relay(client, broker, &secret).await
    });
    Ok(address)
}

async fn relay(mut client: TcpStream, broker: Box<dyn Stream>, secret: &str) -> io::Result<()> {
    client.set_nodelay(true)?;
    let (mut from_client, to_client) = client.split();
    let (from_broker, mut to_broker) = tokio::io::split(broker);
    let requests = async {
        let mut protocol = [0; 8];
        from_client.read_exact(&mut protocol).await?;
        to_broker.write_all(&protocol).await?;
        to_broker.flush().await?;
        let login = read_frame(&mut from_client, MAX_LOGIN_FRAME).await?;
        if !login.windows(secret.len()).any(|bytes| bytes == secret.as_bytes()) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        tokio::io::copy(&mut login.chain(from_client), &mut to_broker).await.map(drop)
    };
    let replies = async {
        let mut from_broker = BufReader::with_capacity(64 << 10, from_broker);
        let mut to_client = BufWriter::with_capacity(64 << 10, to_client);
        let mut original_address = None;
        loop {
            // Frames that have arrived together share a write, and none waits for a later one.
            if !starts_with_whole_frame(from_broker.buffer()) {
                to_client.flush().await?;
            }
            let frame = read_frame(&mut from_broker, MAX_FRAME).await?;
            to_client.write_all(&repair(frame, &mut original_address)).await?;
        }
    };
    tokio::select! {
        ended = requests => ended,
        ended = replies => ended,
    }
}

fn starts_with_whole_frame(bytes: &[u8]) -> bool {
    bytes
        .split_first_chunk::<7>()
        .is_some_and(|(&[_, _, _, size @ ..], rest)| rest.len() > u32::from_be_bytes(size) as usize)
}

/// A whole frame: its type, channel and size, its payload and its end marker.
async fn read_frame(stream: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<Vec<u8>> {
    let mut header = [0; 7];
    stream.read_exact(&mut header).await?;
    let [_, _, _, size @ ..] = header;
    let size = u32::from_be_bytes(size);
    if size > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = header.to_vec();
    frame.resize(header.len() + size as usize + 1, 0);
    stream.read_exact(&mut frame[header.len()..]).await?;
    Ok(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_client_without_the_secret_cannot_log_in() {
        for (name, is_relayed) in [(b"secret", true), (b"guess!", false)] {
            let (ours, mut broker) = tokio::io::duplex(1024);
            let address = start(Box::new(ours), "secret".into(), Duration::from_secs(60));
            let mut client = TcpStream::connect(address.await.unwrap()).await.unwrap();
            let sent = [&b"AMQP\0\0\x09\x01\x01\0\0\0\0\0\x06"[..], name, b"\xce"].concat();
            client.write_all(&sent).await.unwrap();
            client.shutdown().await.unwrap();

            let mut received = Vec::new();
            broker.read_to_end(&mut received).await.unwrap();
            assert_eq!(received, if is_relayed { &sent[..] } else { &sent[..8] });
        }
    }
}
