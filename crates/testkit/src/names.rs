//! Names and ports that no other test uses.

use std::net::{TcpListener, UdpSocket};

/// Returns `prefix` with a random suffix. It is valid as a database, collection or queue name.
pub fn unique(prefix: &str) -> String {
    let random = uuid::Uuid::new_v4().simple().to_string();
    format!("{prefix}_{}", &random[..12])
}

/// Returns a loopback TCP port that no other test gets while this process lives.
pub fn free_port() -> u16 {
    for _ in 0..1000 {
        // Below the ephemeral range, so that no outgoing connection takes it during a restart.
        let address = ("127.0.0.1", fastrand::u16(10_000..30_000));
        // The UDP port of the same number is a lock between processes that the kernel releases.
        if let Ok(claim) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            std::mem::forget(claim);
            return address.1;
        }
    }
    panic!("no free loopback port between 10000 and 30000");
}
