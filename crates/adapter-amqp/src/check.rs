//! What `check` finds out about a feed's exchange, and the user's permissions on it.

use std::time::Duration;

use dispatcher_amqp_link::{Link, Permission};
use dispatcher_config::{Finding, Keys, Verdict};
use dispatcher_core::{Fault, OnUnroutable, Settings};
use serde::Deserialize;

use crate::{AmqpPublisher, TargetState, fault};

const CHECK: &str = "exchange";
/// A broker under an alarm does not answer a publisher at all.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// Stands for the routing keys that are made from documents.
const SAMPLE_KEY: &str = "dispatcher.check";

/// The feed's keys that decide where its messages go. The feed itself declares and validates them.
#[derive(Debug, Deserialize)]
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
            return join(parts);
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
        join(parts)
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
        let answer = ask(self.publisher, |link| link.may_declare(self.exchange, kind)).await;
        finding(answer, "configure", "the user may declare it")
    }

    async fn write(&self) -> Finding {
        let answer = ask(self.publisher, |link| link.may_publish(self.exchange)).await;
        finding(answer, "write", "the user may publish to it")
    }

    async fn topic(&self) -> Finding {
        let fixed_key = match self.routing.routing_key.as_deref() {
            Some(template) => Some(template).filter(|key| !key.contains(['{', '}'])),
            None => (!self.publisher.uses_routing_keys).then_some(""),
        };
        let key = fixed_key.unwrap_or(SAMPLE_KEY);
        let answer = ask(self.publisher, |link| link.may_use_routing_key(self.exchange, key)).await;
        let granted = match (&answer, fixed_key) {
            (_, Some(_)) => "no topic permission forbids it",
            (Ok(Err(_)), None) => {
                let untested = "topic permissions limit the routing keys; not tested: the feed's \
                                keys, which depend on its documents";
                return Finding::new(Verdict::Warn, CHECK, untested).with_fix(
                    "make sure that the write pattern in `rabbitmqctl list_topic_permissions` matches every key",
                );
            }
            (_, None) => "topic permissions were tested with a sample routing key only",
        };
        finding(answer, "topic permissions", granted)
    }
}

/// Fails if the broker says that it would refuse a message to `exchange`.
pub(crate) async fn require_write(publisher: &AmqpPublisher, exchange: &str) -> Result<(), Fault> {
    ask(publisher, |link| link.may_publish(exchange)).await.unwrap_or(Ok(()))
}

/// The broker's answer, or why there is none.
type Answer = Result<Result<(), Fault>, Fault>;

async fn ask<F: Future<Output = Permission>>(
    publisher: &AmqpPublisher,
    question: impl FnOnce(Link) -> F,
) -> Answer {
    let link = publisher.open_link().await?;
    match tokio::time::timeout(ANSWER_TIME, question(link)).await {
        Ok(Permission::Granted) => Ok(Ok(())),
        Ok(Permission::Denied(error)) => Ok(Err(fault::fatal(error))),
        Ok(Permission::Unknown(error)) => Err(error.into()),
        Err(_) => Err(Fault::transient(format!("the broker did not answer in {ANSWER_TIME:?}"))
            .with_fix("check the broker for a memory or disk alarm")),
    }
}

fn finding(answer: Answer, permission: &str, granted: &str) -> Finding {
    match answer {
        Ok(Ok(())) => Finding::new(Verdict::Ok, CHECK, granted),
        Ok(Err(refusal)) => Finding::of_fault(Verdict::Fail, CHECK, &refusal),
        Err(why) => {
            let why = why.with_context(format_args!("not tested: {permission}"));
            Finding::of_fault(Verdict::Skip, CHECK, &why)
        }
    }
}

fn join(parts: Vec<Finding>) -> Finding {
    let has = |verdict: &Verdict| parts.iter().any(|part| part.result == *verdict);
    let worst = [Verdict::Fail, Verdict::Warn, Verdict::Skip].into_iter().find(has);
    let worst = worst.unwrap_or(Verdict::Ok);
    let details: Vec<_> = parts.iter().map(|part| &*part.detail).collect();
    let mut fixes: Vec<_> = parts
        .iter()
        .filter(|part| worst != Verdict::Fail || part.result == Verdict::Fail)
        .filter_map(|part| part.fix.as_deref())
        .collect();
    fixes.dedup();
    let finding = Finding::new(worst, CHECK, details.join("; "));
    if fixes.is_empty() { finding } else { finding.with_fix(fixes.join("; ")) }
}
