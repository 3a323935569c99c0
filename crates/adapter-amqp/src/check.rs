//! What `check` finds out about a feed's exchange, and the user's permissions on it.

use dispatcher_amqp_link::Permission;
use dispatcher_config::{Finding, Keys, Verdict};
use dispatcher_core::{Fault, OnUnroutable, Settings};
use serde::Deserialize;

use crate::{AmqpPublisher, TargetState, fault};

const CHECK: &str = "exchange";
/// Stands for the routing keys that are made from documents.
const SAMPLE_KEY: &str = "dispatcher.check";

/// The feed's keys that decide where its messages go. The feed itself declares and validates them.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Routing {
    routing_key: Option<String>,
    envelope: Option<String>,
}

impl Keys for Routing {}

impl Routing {
    /// MassTransit's messages do not go to the feed's own exchange.
    pub(crate) fn has_exchange_for_each_type(&self) -> bool {
        let is_masstransit =
            |name: &str| name.replace(['-', '_'], "").eq_ignore_ascii_case("masstransit");
        self.envelope.as_deref().is_some_and(is_masstransit)
    }
}

pub(crate) struct FeedCheck<'a> {
    pub(crate) publisher: &'a AmqpPublisher,
    pub(crate) exchange: &'a str,
    pub(crate) may_declare: bool,
    pub(crate) routing: &'a Routing,
}

impl FeedCheck<'_> {
    /// One finding, which lists each part and has the verdict of the worst.
    pub(crate) async fn run(&self, settings: &Settings) -> Finding {
        let state = match self.publisher.probe().await {
            Ok(probe) => probe.target,
            Err(fault) => return Finding::of_fault(Verdict::Fail, CHECK, &fault),
        };
        let mut parts = vec![self.existence(&state, settings)];
        if parts[0].result == Verdict::Fail {
            return parts.remove(0);
        }
        let is_missing = state == TargetState::Missing;
        if is_missing {
            parts.push(self.configure().await);
        }
        if self.routing.has_exchange_for_each_type() {
            let untested = "not tested: configure and write permissions on the exchange of each \
                            message type";
            parts.push(Finding::new(Verdict::Ok, CHECK, untested));
            return Finding::join(CHECK, &parts);
        }
        let write = self.write().await;
        let may_write = write.result == Verdict::Ok;
        parts.push(write);
        if may_write && is_missing {
            let untested = "not tested: topic permissions, which need the exchange to exist";
            parts.push(Finding::new(Verdict::Ok, CHECK, untested));
        } else if may_write {
            parts.push(self.topic().await);
        }
        Finding::join(CHECK, &parts)
    }

    fn existence(&self, state: &TargetState, settings: &Settings) -> Finding {
        let (name, kind) = (self.exchange, self.publisher.exchange_type.to_declare());
        let finding =
            |verdict, state: &str| Finding::new(verdict, CHECK, format!("{name:?} {state}"));
        match (state, self.may_declare) {
            (TargetState::Exists, _) => finding(Verdict::Ok, "exists"),
            (TargetState::ExistsUnverified, _) => {
                finding(Verdict::Warn, "exists, and its type cannot be verified").with_fix(format!(
                    "make sure that its type is {kind}, or give the RabbitMQ user the configure \
                     permission on it and keep declare_exchange = true"
                ))
            }
            (TargetState::Missing, true) => {
                finding(Verdict::Warn, &format!("will be declared as {kind}, with no queue"))
                    .with_fix(match settings.on_unroutable {
                        OnUnroutable::Hold => {
                            "bind a queue to it; the feed holds its messages until then"
                        }
                        _ => {
                            "create the exchange and bind a queue before the feed starts; \
                             messages that match no queue are dropped"
                        }
                    })
            }
            (TargetState::Missing, false) => finding(Verdict::Fail, "is missing")
                .with_fix("create it, or set declare_exchange = true"),
            (TargetState::Unknown(why), false) => Finding::of_fault(Verdict::Skip, CHECK, why),
            (TargetState::Unknown(why) | TargetState::Unfit(why), _) => {
                Finding::of_fault(Verdict::Fail, CHECK, why)
            }
        }
    }

    async fn configure(&self) -> Finding {
        let kind = self.publisher.exchange_type.to_declare();
        let answer = self.publisher.ask(|link| link.may_declare(self.exchange, kind)).await;
        answer.finding(CHECK, "configure", "the user may declare it")
    }

    async fn write(&self) -> Finding {
        let answer = self.publisher.ask(|link| link.may_publish(self.exchange)).await;
        answer.finding(CHECK, "write", "the user may publish to it")
    }

    async fn topic(&self) -> Finding {
        let fixed_key = match self.routing.routing_key.as_deref() {
            Some(template) => Some(template).filter(|key| !key.contains(['{', '}'])),
            None => (!self.publisher.uses_routing_keys).then_some(""),
        };
        let key = fixed_key.unwrap_or(SAMPLE_KEY);
        let answer = self.publisher.ask(|link| link.may_use_routing_key(self.exchange, key)).await;
        let granted = match (&answer, fixed_key) {
            (_, Some(_)) => "no topic permission forbids it",
            (Permission::Denied(_), None) => {
                let untested = "topic permissions limit the routing keys; not tested: the feed's \
                                keys, which depend on its documents";
                return Finding::new(Verdict::Warn, CHECK, untested).with_fix(
                    "make sure that the write pattern in `rabbitmqctl list_topic_permissions` matches every key",
                );
            }
            (_, None) => "topic permissions were tested with a sample routing key only",
        };
        answer.finding(CHECK, "topic permissions", granted)
    }
}

/// Fails if the broker says that it would refuse a message to `exchange`.
pub(crate) async fn require_write(publisher: &AmqpPublisher, exchange: &str) -> Result<(), Fault> {
    match publisher.ask(|link| link.may_publish(exchange)).await {
        Permission::Denied(error) => Err(fault::fatal(error)),
        Permission::Granted | Permission::Unknown(_) => Ok(()),
    }
}
