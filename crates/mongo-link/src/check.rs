//! What the command `check` of either daemon finds out about MongoDB itself.

use dispatcher_config::{Finding, Verdict};
use dispatcher_core::Fault;

use crate::{Deployment, MongoLink, Privilege, Privileges};

impl MongoLink {
    /// Reports the URI's warnings, whether the deployment can be used, and whether it is too old.
    /// The deployment is `None` if it cannot be used, so that other checks would only say the same.
    pub async fn check(&self, program: &str) -> (Vec<Finding>, Option<Deployment>) {
        let warn = |text: &String| Finding::new(Verdict::Warn, "mongodb uri", text);
        let mut findings = Vec::from_iter(self.uri_warnings().iter().map(warn));
        let deployment = match self.deployment_with_majority().await {
            Ok(deployment) => deployment,
            Err(fault) => {
                findings.push(Finding::of_fault(Verdict::Fail, "mongodb", &fault));
                return (findings, None);
            }
        };
        let server = match deployment.sharded {
            true => "a sharded cluster",
            false => "a replica set that has a majority of its members running",
        };
        findings.push(Finding::new(Verdict::Ok, "mongodb", format!("connected to {server}")));
        if deployment.is_outdated {
            let detail =
                format!("it is older than MongoDB 6.0, the oldest that {program} is tested with");
            findings
                .push(Finding::new(Verdict::Warn, "version", detail).with_fix("upgrade MongoDB"));
        }
        (findings, Some(deployment))
    }

    async fn deployment_with_majority(&self) -> Result<Deployment, Fault> {
        let deployment = self.deployment().await?;
        if !deployment.sharded {
            self.await_majority().await?;
        }
        Ok(deployment)
    }
}

impl Privileges {
    /// Compares the result of [`read`](Self::read) with what `who`, such as "the feed", needs.
    pub fn check(granted: &Result<Self, Fault>, needed: &[Privilege], who: &str) -> Finding {
        let finding = |verdict, detail: &str| Finding::new(verdict, "privileges", detail);
        let missing: Vec<_> = match granted {
            Ok(granted) => needed.iter().filter_map(|privilege| granted.lacks(privilege)).collect(),
            Err(fault) => return finding(Verdict::Skip, fault.message()),
        };
        if missing.is_empty() {
            return finding(Verdict::Ok, &format!("the user has all that {who} needs"));
        }
        finding(Verdict::Fail, &format!("the user lacks {}", missing.join("; ")))
            .with_fix("grant them to a role of the MongoDB user")
    }
}
