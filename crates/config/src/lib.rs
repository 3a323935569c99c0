//! Config from files, variables and flags, in which every value remembers where it came from.
//!
//! Each part of a program describes its table as a struct. A key that no struct has is refused.
//!
//! ```
//! use std::time::Duration;
//!
//! use dispatcher_config::{Keys, Layers};
//!
//! #[derive(serde::Deserialize)]
//! struct Tick {
//!     every: Duration,
//! }
//!
//! impl Keys for Tick {
//!     const DEFAULTS: &[(&str, &str)] = &[("every", "1s")];
//! }
//!
//! let config = Layers::default().table::<Tick>("tick").files(&[])?.finish();
//! assert_eq!(config.section("tick").read::<Tick>()?.every, Duration::from_secs(1));
//! # Ok::<(), dispatcher_core::Fault>(())
//! ```

mod adapter;
mod declared;
mod file;
mod keys;
mod layers;
mod lease;
mod literal;
mod mask;
mod schema;
mod section;
mod template;
mod time;
mod tree;
mod value;

pub use adapter::{Finding, PublisherConfig, Target, Verdict};
pub use file::file_versions;
pub use keys::Keys;
pub use layers::Layers;
pub use lease::Lease;
pub use mask::mask;
pub use section::{Config, Flag, Row, Section};
pub use template::Template;
pub use time::{format_duration, format_time, parse_start, parse_time};
pub use value::{Scalar, Size};
