//! Tries what the service needs of its servers, and changes nothing.

mod broker;
mod namespaces;
mod stored;

use dispatcher_config::{Finding, Verdict};

use super::installation::{self, State};
use super::setup::Setup;

/// Without a server, the checks that need it are left out, since each would only say the same.
pub(super) async fn check(setup: &Setup) -> Vec<Finding> {
    let Setup { mongo, registry, topology, policy, .. } = setup;
    if let Err(fault) = topology.check().and_then(|()| registry.check()) {
        return vec![Finding::of_fault(Verdict::Fail, "config", &fault)];
    }
    let allowed = Vec::from_iter(policy.allowed.iter().map(ToString::to_string)).join(", ");
    let feed = if setup.has_own_feed { "the embedded feed" } else { "an external feed" };
    let config = if allowed.is_empty() {
        Finding::new(Verdict::Warn, "config", "no namespace is allowed, so every query is refused")
            .with_fix("call Service::allow")
    } else {
        Finding::new(Verdict::Ok, "config", format!("allows {allowed}, with {feed}"))
    };

    let ((mongodb, deployment), rabbitmq) =
        tokio::join!(mongo.check("queryd"), broker::server(setup));
    let has_broker = rabbitmq.result == Verdict::Ok;
    let mut findings = [vec![config], mongodb].concat();
    let mut lease = None;
    if deployment.is_some() {
        findings.extend(namespaces::check(setup).await);
        match stored::check(setup).await {
            Ok(stored) => {
                findings.extend(stored.findings);
                lease = Some(stored.has_active_instance);
            }
            Err(fault) => findings.push(Finding::of_fault(Verdict::Fail, "registry", &fault)),
        }
    }
    findings.push(rabbitmq);
    if has_broker {
        findings.extend(broker::permissions(setup).await);
        if let Some(has_active_instance) = lease {
            findings.push(check_installation(setup, has_active_instance).await);
        }
    }
    findings
}

async fn check_installation(setup: &Setup, has_active_instance: bool) -> Finding {
    const CHECK: &str = "installation";
    let passed = |detail| Finding::new(Verdict::Ok, CHECK, detail);
    match installation::verify(setup).await {
        Ok(State::New) => passed("it is new, and no other registry uses its [topology] names"),
        Ok(State::Confirmed) => passed("the registry and the broker belong together"),
        // An active instance on this broker would have declared the markers.
        Ok(State::Unmarked) if has_active_instance => {
            Finding::of_fault(Verdict::Fail, CHECK, &installation::other_broker(setup))
        }
        Ok(State::Unmarked) => Finding::new(
            Verdict::Warn,
            CHECK,
            "the registry has been used at this broker's address, but the broker has none of its \
             .owner exchanges",
        )
        .with_fix("if this is the right broker, start queryd, which declares them again"),
        Err(fault) => Finding::of_fault(Verdict::Fail, CHECK, &fault),
    }
}
