//! I/O that the adapters share, whichever server they talk to.
//!
//! ```no_run
//! let password = dispatcher_io::read_limited("/run/secrets/password", 1 << 20)?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod file;
mod reconnect;
mod signal;

pub use file::{read_limited, read_once};
pub use reconnect::Reconnect;
pub use signal::stop_signal;
