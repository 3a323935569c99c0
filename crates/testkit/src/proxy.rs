//! A TCP proxy that fails on demand.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use crate::background::BACKGROUND;

/// Forwards a loopback port to a server until it is told to misbehave.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
    task: AbortHandle,
}

/// What a [`Proxy`] has done, so that a test can prove that its fault happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProxyCounts {
    /// Connections let through.
    pub accepted: u64,
    /// Connections closed on arrival.
    pub refused: u64,
    /// Connections closed by [`Proxy::cut`].
    pub cut: u64,
    /// Connections open now.
    pub open: u64,
    /// Bytes passed on, in either direction.
    pub forwarded: u64,
    /// Bytes thrown away, in either direction.
    pub swallowed: u64,
}

#[derive(Debug, Default)]
struct Shared {
    faults: watch::Sender<Faults>,
    counts: Mutex<ProxyCounts>,
    /// The bytes passed on in each direction of each connection, if they are recorded.
    recording: Mutex<Option<HashMap<u64, Vec<u8>>>>,
    directions: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    swallow_requests: bool,
    swallow_replies: bool,
    hold: bool,
    refuse: bool,
    cuts: u64,
}

impl Proxy {
    /// Starts a proxy for `upstream`, given as `host:port`.
    pub fn start(upstream: impl Into<String>) -> Self {
        Self::round_robin(vec![upstream.into()])
    }

    /// Starts a load balancer, which gives each new connection to the next of `upstreams`.
    pub fn round_robin(upstreams: Vec<String>) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").expect("a loopback port");
        listener.set_nonblocking(true).expect("a non-blocking socket");
        let port = listener.local_addr().expect("a bound socket").port();
        let shared = Arc::new(Shared::default());
        let task = BACKGROUND.spawn(accept(listener, upstreams, shared.clone()));
        Self { port, shared, task: task.abort_handle() }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its address, as `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// What it has done so far.
    pub fn counts(&self) -> ProxyCounts {
        *self.shared.counts.lock().unwrap()
    }

    /// Keeps a copy of all that it passes on from now on.
    pub fn record(&self) {
        self.shared.recording.lock().unwrap().get_or_insert_default();
    }

    /// Whether it has passed `text` on, in either direction, since [`Self::record`].
    pub fn has_carried(&self, text: &str) -> bool {
        let recording = self.shared.recording.lock().unwrap();
        let mut streams = recording.as_ref().expect("a proxy that records").values();
        streams.any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }

    /// Throws away the bytes in both directions, and keeps the connections open.
    pub fn swallow(&self) {
        self.set(|faults| (faults.swallow_requests, faults.swallow_replies) = (true, true));
    }

    /// Throws away only what the server sends, so that it acts and the client never learns.
    pub fn swallow_replies(&self) {
        self.set(|faults| faults.swallow_replies = true);
    }

    /// Stops passing bytes on without losing any, as a frozen server would.
    pub fn hold(&self) {
        self.set(|faults| faults.hold = true);
    }

    /// Closes new connections on arrival. The open ones go on.
    pub fn refuse(&self) {
        self.set(|faults| faults.refuse = true);
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.set(|faults| faults.cuts += 1);
    }

    /// Ends every fault. A connection that has lost bytes stays silent until it is cut.
    pub fn heal(&self) {
        self.set(|faults| *faults = Faults { cuts: faults.cuts, ..Faults::default() });
    }

    fn set(&self, change: impl FnOnce(&mut Faults)) {
        self.shared.faults.send_modify(change);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    fn count(&self, change: impl FnOnce(&mut ProxyCounts)) {
        change(&mut self.counts.lock().unwrap());
    }
}

async fn accept(listener: std::net::TcpListener, upstreams: Vec<String>, shared: Arc<Shared>) {
    let listener = TcpListener::from_std(listener).expect("a listener");
    let mut upstreams = upstreams.into_iter().cycle();
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let Faults { refuse, cuts, .. } = *shared.faults.borrow();
        if refuse {
            shared.count(|counts| counts.refused += 1);
            continue;
        }
        shared.count(|counts| counts.accepted += 1);
        shared.count(|counts| counts.open += 1);
        let (upstream, shared) = (upstreams.next().expect("an upstream"), shared.clone());
        connections.spawn(async move {
            let mut faults = shared.faults.subscribe();
            tokio::select! {
                biased;
                _ = faults.wait_for(|faults| faults.cuts > cuts) => shared.count(|c| c.cut += 1),
                _ = relay(client, &upstream, &shared) => {}
            }
            shared.count(|counts| counts.open -= 1);
        });
    }
}

async fn relay(mut client: TcpStream, upstream: &str, shared: &Shared) -> std::io::Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::select! {
        end = pump(from_client, to_server, shared, |faults| faults.swallow_requests) => end,
        end = pump(from_server, to_client, shared, |faults| faults.swallow_replies) => end,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    shared: &Shared,
    swallows: fn(&Faults) -> bool,
) -> std::io::Result<()> {
    let mut faults = shared.faults.subscribe();
    let mut buffer = vec![0; 64 * 1024];
    let direction = shared.directions.fetch_add(1, Ordering::Relaxed);
    // TCP never delivers the bytes after a hole.
    let mut holed = false;
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        holed |= faults.wait_for(|faults| !faults.hold).await.is_ok_and(|now| swallows(&now));
        if holed {
            shared.count(|counts| counts.swallowed += length as u64);
        } else {
            if let Some(recording) = shared.recording.lock().unwrap().as_mut() {
                recording.entry(direction).or_default().extend(&buffer[..length]);
            }
            to.write_all(&buffer[..length]).await?;
            shared.count(|counts| counts.forwarded += length as u64);
        }
    }
}
