//! Connections that were given up on, and that the broker has not read to their end.
//!
//! A broker under an alarm reads nothing, not even a close, so each of them stays open with its
//! messages in memory. Counting them keeps that bounded, however long the alarm lasts.

use amqprs::channel::BasicQosArguments;
use dispatcher_amqp_link::ConfirmLink;
use dispatcher_core::{Fault, Tag};
use tokio::task::JoinHandle;

const MOST_LINKS: usize = 2;

/// Each link, with a request that was sent behind its last message.
#[derive(Default)]
pub(crate) struct Stalled(Vec<(ConfirmLink<Tag>, JoinHandle<()>)>);

impl Stalled {
    pub(crate) fn add(&mut self, link: ConfirmLink<Tag>) {
        if !is_waiting(&link) {
            return;
        }
        // A confirm can be lost for good. An answer to this shows that the broker reads all the same.
        let channel = link.link().channel().clone();
        let ask = async move { drop(channel.basic_qos(BasicQosArguments::default()).await) };
        self.0.push((link, tokio::spawn(ask)));
    }

    /// Fails while another connection would be one too many.
    pub(crate) fn check_room(&mut self) -> Result<(), Fault> {
        self.0.retain(|(link, request)| is_waiting(link) && !request.is_finished());
        if self.0.len() < MOST_LINKS {
            return Ok(());
        }
        Err(Fault::transient("the broker is up, but confirms nothing")
            .with_fix("check the broker for a memory or disk alarm")
            .with_summary("the broker confirms nothing; look for a memory or disk alarm"))
    }
}

fn is_waiting(link: &ConfirmLink<Tag>) -> bool {
    link.link().is_open() && !link.is_settled()
}
