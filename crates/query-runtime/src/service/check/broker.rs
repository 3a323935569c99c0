//! Checks RabbitMQ: the connection, the exchanges and the user's permissions.

use dispatcher_amqp_link::{Error, ErrorKind, Link, Permission};
use dispatcher_config::{Finding, Verdict};
use dispatcher_core::Fault;

use crate::service::installation;
use crate::service::setup::Setup;
use crate::{Topology, amqp};

const CONNECTION: &str = "queryd check";
const EXCHANGE: &str = "exchange";

pub(super) async fn server(setup: &Setup) -> Finding {
    match setup.broker.open(CONNECTION).await {
        Ok(link) => {
            link.close().await;
            Finding::new(Verdict::Ok, "rabbitmq", format!("{} at {}", link.server(), link.peer()))
        }
        Err(error) => Finding::new(Verdict::Fail, "rabbitmq", error.message())
            .with_fix(error.fix().unwrap_or("check rabbitmq.uri, and that the broker is running")),
    }
}

pub(super) async fn permissions(setup: &Setup) -> Vec<Finding> {
    let Topology { register_exchange, remove_exchange, reply_exchange, register_queue, .. } =
        &setup.topology;
    let Topology { changes_exchange, changes_queue, .. } = &setup.topology;
    let mut findings = vec![
        exchange(setup, register_exchange, "fanout", Some(register_queue)).await,
        exchange(setup, remove_exchange, "fanout", Some(register_queue)).await,
        exchange(setup, reply_exchange, "direct", None).await,
    ];
    let mut untested =
        "not tested: the queues' types, and configure and read permissions on them".to_owned();
    if !setup.has_own_feed {
        findings.push(exchange(setup, changes_exchange, "topic", Some(changes_queue)).await);
        untested += &format!("; topic permissions on {changes_exchange:?}");
    }
    findings.extend([markers(setup).await, reply_to(setup).await]);
    findings.push(Finding::new(Verdict::Skip, "queues", untested));
    findings
}

/// queryd binds `queue` to the exchange, or with no queue it publishes there.
async fn exchange(setup: &Setup, name: &str, kind: &str, queue: Option<&str>) -> Finding {
    let mut parts = match declare_again(setup, name, kind).await {
        Ok(true) => vec![Finding::new(Verdict::Ok, EXCHANGE, format!("{name:?} exists as {kind}"))],
        Ok(false) => vec![
            Finding::new(Verdict::Ok, EXCHANGE, format!("{name:?} will be declared as {kind}")),
            ask(setup, |link| link.may_declare(name, kind)).await.finding(
                EXCHANGE,
                "configure",
                "the user may declare it",
            ),
        ],
        Err(error) if error.kind() == ErrorKind::Refused(406) => {
            return Finding::of_fault(Verdict::Fail, EXCHANGE, &error.into()).with_fix(format!(
                "delete that exchange, so that queryd can declare it as a durable {kind} exchange, \
                 or set another name under [topology]"
            ));
        }
        Err(error) => return Finding::of_fault(Verdict::Fail, EXCHANGE, &error.into()),
    };
    parts.push(match queue {
        Some(queue) => {
            let answer = ask(setup, |link| link.may_bind(queue, name)).await;
            answer.finding(EXCHANGE, "read", &format!("the user may bind {queue:?} to it"))
        }
        None => {
            let answer = ask(setup, |link| link.may_publish(name)).await;
            answer.finding(EXCHANGE, "write", "the user may publish to it")
        }
    });
    Finding::join(EXCHANGE, &parts)
}

/// Says whether the exchange exists. Declaring one that does changes nothing, and is refused
/// whenever the service's own request would be.
async fn declare_again(setup: &Setup, name: &str, kind: &str) -> Result<bool, Error> {
    let link = setup.broker.open(CONNECTION).await?;
    match link.find_exchange(name).await {
        Err(error) if error.kind() == ErrorKind::Refused(404) => return Ok(false),
        found => found?,
    }
    amqp::declare_exchange(&link, name, kind).await?;
    link.close().await;
    Ok(true)
}

/// The exchanges that mark the installation's names.
async fn markers(setup: &Setup) -> Finding {
    const CHECK: &str = "owner exchanges";
    for marker in installation::markers(&setup.topology) {
        // Its `alternate-exchange` needs what a binding does: read on the marker, and write on the
        // other name. That name ends with an id, which a new installation does not have yet.
        let alternate = installation::alternate(&marker, &"0".repeat(32));
        let answers = [
            ("the configure permission", configure_marker(setup, &marker).await),
            (
                "read on it and write on its name followed by a dot and an id",
                ask(setup, |link| link.may_bind(&alternate, &marker)).await,
            ),
        ];
        for (permission, answer) in answers {
            match answer {
                Permission::Granted => {}
                Permission::Denied(error) => {
                    // The broker's words would be about a binding, which queryd never asks for.
                    let mut finding =
                        Finding::of_fault(Verdict::Fail, CHECK, &installation::marker_fault(error));
                    finding.detail =
                        format!("the user may not declare {marker:?}, which needs {permission}");
                    return finding;
                }
                unknown @ Permission::Unknown(_) => return unknown.finding(CHECK, permission, ""),
            }
        }
    }
    Finding::new(Verdict::Ok, CHECK, "the user may declare them")
}

async fn configure_marker(setup: &Setup, marker: &str) -> Permission {
    match ask(setup, |link| link.may_declare(marker, "fanout")).await {
        // The marker exists, and the broker compares it only after it has checked the permission.
        Permission::Unknown(error) if error.kind() == ErrorKind::Refused(406) => {
            Permission::Granted
        }
        answer => answer,
    }
}

async fn reply_to(setup: &Setup) -> Finding {
    const CHECK: &str = "reply_to";
    match ask(setup, |link| link.may_publish("")).await {
        Permission::Denied(error) => {
            let fault = Fault::from(error).with_context("refusals cannot be sent to reply_to");
            Finding::of_fault(Verdict::Warn, CHECK, &fault)
                .with_fix("give queryd's user the write permission on amq.default")
        }
        answer => {
            answer.finding(CHECK, "write on amq.default", "the user may publish to amq.default")
        }
    }
}

async fn ask<F: Future<Output = Permission>>(
    setup: &Setup,
    question: impl FnOnce(Link) -> F,
) -> Permission {
    setup.broker.ask(CONNECTION, question).await
}
