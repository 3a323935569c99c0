//! Connections that were given up on, and that the broker has not read to their end.
//!
//! A broker under an alarm reads nothing, not even a close, so each of them stays open with its
//! messages in memory. Counting them keeps that bounded, however long the alarm lasts.

use amqprs::channel::BasicQosArguments;
use dispatcher_amqp_link::ConfirmLink;
use dispatcher_core::Fault;
use tokio::task::JoinSet;

use crate::session::Receipt;

const MOST_LINKS: usize = 2;

/// A task for each link, which holds it for as long as the broker has not read it.
#[derive(Default)]
pub(crate) struct Stalled(JoinSet<()>);

impl Stalled {
    pub(crate) fn add(&mut self, link: ConfirmLink<Receipt>) {
        if !link.link().is_open() || link.is_settled() {
            return;
        }
        // A confirm can be lost for good. An answer to this shows that the broker reads all the same.
        let channel = link.link().channel().clone();
        // In a task of its own, because amqprs panics when a request is cancelled.
        let ask = async move { drop(channel.basic_qos(BasicQosArguments::default()).await) };
        let answer = tokio::spawn(ask);
        self.0.spawn(async move {
            let _ = answer.await;
            drop(link);
        });
    }

    /// Fails while another connection would be one too many.
    pub(crate) fn check_room(&mut self) -> Result<(), Fault> {
        while self.0.try_join_next().is_some() {}
        if self.0.len() < MOST_LINKS {
            return Ok(());
        }
        Err(Fault::transient("the broker is up, but confirms nothing")
            .with_fix("check the broker for a memory or disk alarm")
            .with_summary("the broker confirms nothing; look for a memory or disk alarm"))
    }
}
