//! A loopback relay that makes the broker seem a network hop away, by delaying its answers.
//!
//! It uses threads, since Tokio's timers are only exact to a millisecond.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const DELAY: Duration = Duration::from_millis(2);
/// More answers than this can be on their way only if they are not read.
const MOST_DELAYED: usize = 4096;

/// Relays to `broker`, given as `host:port`, until the process ends. It gives its own address.
pub(super) fn start(broker: String) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let broker = broker.clone();
            thread::spawn(move || relay(&client, &TcpStream::connect(broker)?));
        }
    });
    Ok(address)
}

fn relay(mut client: &TcpStream, mut broker: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let (sender, answers) = mpsc::sync_channel(MOST_DELAYED);
    thread::scope(|scope| {
        scope.spawn(move || {
            // `io::copy` would take 8 KiB at a time.
            let _ = forward(client, |bytes| broker.write_all(bytes));
            broker.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            forward(broker, |bytes| {
                sender.send((Instant::now() + DELAY, bytes.to_vec())).map_err(io::Error::other)
            })
        });
        let _ = answers.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)
        });
        client.shutdown(Shutdown::Both)
    })
}

fn forward(mut from: &TcpStream, mut to: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to(&buffer[..length])?,
        }
    }
}
