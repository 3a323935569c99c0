//! `check`.

use dispatcher::config::{Finding, Verdict};
use dispatcher::{Fault, Feeds};
use dispatcher_daemon::{mask_words, one_line, report};
use serde_json::json;

use crate::cli::Format;
use crate::output::count;

pub(crate) async fn check(feeds: Result<Feeds, Fault>, format: Format) -> Result<(), Fault> {
    let findings = match async { feeds?.check().await }.await {
        Ok(findings) => findings,
        Err(fault) if format.json => {
            let mut finding = Finding::of_fault(Verdict::Fail, "config", &fault);
            finding.detail = mask_words(&finding.detail);
            return report::print(&report::json(json!({ "passed": false, "checks": [finding] })))
                .and(Err(fault));
        }
        Err(fault) => return Err(fault),
    };
    let failed = findings.iter().filter(|finding| finding.result == Verdict::Fail).count() as u64;
    report::print(&if format.json {
        report::json(json!({ "passed": failed == 0, "checks": findings }))
    } else {
        table(&findings)
    })?;
    if failed == 0 {
        Ok(())
    } else {
        Err(Fault::fatal(format!("{} failed", count(failed, "check"))))
    }
}

pub(crate) fn table(findings: &[Finding]) -> String {
    let table =
        report::table(findings.iter().map(|Finding { result, feed, check, detail, .. }| {
            let result = format!("{result:?}").to_uppercase();
            [result, feed.clone().unwrap_or_default(), (*check).to_owned(), detail.clone()]
        }));
    let with_fix = |(row, finding): (&str, &Finding)| match &finding.fix {
        Some(fix) => format!("{row}\n      fix: {}\n", one_line(fix)),
        None => format!("{row}\n"),
    };
    table.lines().zip(findings).map(with_fix).collect()
}
