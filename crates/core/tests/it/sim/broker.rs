//! A broker with one queue, and the links to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dispatcher_core::machine::Call;
use dispatcher_core::{Message, Outcome, Tag};

use super::dice::{Dice, Mishap};

pub(crate) const SIZE_LIMIT: usize = 1000;

/// A commit's index, and which of its messages.
pub(crate) type Id = (usize, usize);

#[derive(Default)]
pub(crate) struct Broker {
    pub(crate) received: Vec<Id>,
    /// What the queue has taken, and what matched no queue if the feed does not hold those.
    pub(crate) taken: BTreeSet<Id>,
    /// What the queue has taken.
    pub(crate) queued: BTreeSet<Id>,
    /// The commits with a message that matched no queue, if the feed does not hold those.
    pub(crate) given_up: BTreeSet<usize>,
    pub(crate) links: Vec<Link>,
    /// It answers nothing, as under a resource alarm.
    pub(crate) blocked: bool,
    pub(crate) unbound: bool,
    /// The one message of each commit that matches the queue even so.
    pub(crate) bound_copy: Option<usize>,
    /// It answers for every commit but this one, as if its queue had no majority.
    pub(crate) deaf_to: Option<usize>,
    /// The queue of these commits is full.
    pub(crate) full_for: BTreeSet<usize>,
    /// Whether it has refused a message, or returned one that the feed holds.
    pub(crate) has_refused: bool,
    /// How long each answer takes, beyond the usual.
    pub(crate) delay: Duration,
    /// The links before this one refuse every message.
    pub(crate) first_sound_link: usize,
}

pub(crate) struct Link {
    pub(crate) process: usize,
    pub(crate) call: Call,
    /// Whether the instance still hears from it.
    pub(crate) up: bool,
    /// Whether the broker has lost a message of it, and so every later one.
    pub(crate) severed: bool,
    /// When the last message sent will arrive. A link keeps its order.
    pub(crate) busy_until: Duration,
    /// The messages with no outcome yet, and their sizes.
    pub(crate) flying: BTreeMap<Tag, (Id, usize)>,
}

pub(crate) fn id(message: &Message) -> Id {
    let (commit, part) = message.id.split_once(':').unwrap();
    (commit.parse().unwrap(), part.parse().unwrap())
}

impl Broker {
    pub(crate) fn connect(&mut self, process: usize, call: Call) -> usize {
        self.links.push(Link {
            process,
            call,
            up: true,
            severed: false,
            busy_until: Duration::ZERO,
            flying: BTreeMap::new(),
        });
        self.links.len() - 1
    }

    pub(crate) fn judge(&self, link: usize, message: &Message, dice: &mut Dice) -> Outcome {
        let is_unbound = self.unbound && self.bound_copy != Some(id(message).1);
        let is_full = self.full_for.contains(&id(message).0);
        if link < self.first_sound_link || is_full || dice.strikes(Mishap::Nack) {
            Outcome::Refused
        } else if is_unbound || dice.strikes(Mishap::Return) {
            Outcome::Unroutable
        } else {
            Outcome::Confirmed
        }
    }

    /// The commit of each message received.
    pub(crate) fn commits(&self) -> Vec<usize> {
        self.received.iter().map(|(commit, _)| *commit).collect()
    }
}
