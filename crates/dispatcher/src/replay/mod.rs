//! Publishes a feed's stored commits again.

mod job;
mod paced;
mod preview;
mod request;
mod resumable;
mod run;

pub use job::JobRun;
pub use preview::{PreviewedMessage, ReplayPreview};
pub use request::ReplayRequest;
pub use run::ReplayReport;
