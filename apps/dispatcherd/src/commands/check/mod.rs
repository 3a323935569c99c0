//! `check`: tries what the feeds need, with the code that they run, and changes nothing.

mod mongodb;
mod privileges;

use dispatcher_core::{Fault, OnUnroutable};
use dispatcher_daemon::{Error, one_line, report};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{AT_ONCE, count};
use crate::adapters::{AnyPublisher, Presence, Target};
use crate::cli::Format;
use crate::config::{Feed, Setup};

/// One finding.
struct Line {
    verdict: Verdict,
    feed: Option<String>,
    check: &'static str,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Ok,
    /// It could not be tested, and running does not depend on it.
    Skip,
    /// The feed runs, perhaps not as it was meant to.
    Warn,
    Fail,
}

pub(super) async fn check(setup: Result<Setup, Error>, format: Format) -> Result<(), Error> {
    let setup = match setup.and_then(|setup| setup.require_broker().map(|()| setup)) {
        Ok(setup) => setup,
        Err(error) if format.json => {
            let mut line = Line::new(Verdict::Fail, "config", error.message());
            line.fix = error.fix().map(str::to_owned);
            return report::print(&render(&[line], format)).and(Err(error));
        }
        Err(error) => return Err(error),
    };
    let mut lines = vec![Line::new(Verdict::Ok, "config", count(setup.feeds.len() as u64, "feed"))];
    let (database, broker) = tokio::join!(mongodb::check(&setup), rabbitmq(&setup));
    lines.extend(database?.into_iter().chain(broker?));
    lines.sort_by(|a, b| a.feed.cmp(&b.feed));
    report::print(&render(&lines, format))?;
    match lines.iter().filter(|line| line.verdict == Verdict::Fail).count() {
        0 => Ok(()),
        failed => Err(Error::failure(format!("{} failed", count(failed as u64, "check")))),
    }
}

async fn rabbitmq(setup: &Setup) -> Result<Vec<Line>, Error> {
    let probe = async |feed: &Feed| -> Result<_, Error> {
        Ok(AnyPublisher::new(setup, feed, &Target::Feed)?.probe().await)
    };
    let feeds: Vec<_> = setup.feeds.iter().filter(|feed| feed.exchange().is_some()).collect();
    let Some(first) = feeds.first() else { return Ok(Vec::new()) };
    let mut lines = match probe(first).await? {
        Ok((server, _)) => vec![Line::new(Verdict::Ok, "rabbitmq", server)],
        Err(fault) => return Ok(vec![Line::fault(Verdict::Fail, "rabbitmq", &fault)]),
    };
    let probes = stream::iter(feeds.iter().copied().map(probe)).buffered(AT_ONCE);
    for (feed, probe) in feeds.iter().zip(probes.try_collect::<Vec<_>>().await?) {
        let Some(exchange) = feed.exchange() else { continue };
        let name = &exchange.name;
        let line = |verdict, detail| Line::new(verdict, "exchange", detail);
        let line = match (probe.map(|(_, presence)| presence), exchange.declare) {
            (Ok(Presence::Exists), _) => line(Verdict::Ok, format!("{name:?} exists")),
            (Ok(Presence::Unverified), _) => line(
                Verdict::Warn,
                format!("{name:?} exists, and its type cannot be verified"),
            )
            .with_fix(format!(
                "make sure that it is {}, or give the user configure on it and leave declare_exchange on",
                exchange.kind.to_declare()
            )),
            (Ok(Presence::Missing), true) => {
                let kind = exchange.kind.to_declare();
                line(Verdict::Warn, format!("{name:?} will be declared as {kind}, with no queue"))
                    .with_fix(match feed.settings.on_unroutable {
                        OnUnroutable::Hold => "bind a queue to it; the feed holds its messages until then",
                        _ => "declare it and bind a queue first, or early messages reach nobody",
                    })
            }
            (Ok(Presence::Missing), false) => line(Verdict::Fail, format!("{name:?} is missing"))
                .with_fix("create it, or set declare_exchange = true"),
            (Ok(Presence::Unknown(why)), false) => Line::fault(Verdict::Skip, "exchange", &why),
            (Ok(Presence::Unknown(why) | Presence::Unfit(why)) | Err(why), _) => {
                Line::fault(Verdict::Fail, "exchange", &why)
            }
        };
        lines.push(line.of(feed));
    }
    Ok(lines)
}

fn render(lines: &[Line], format: Format) -> String {
    if format.json {
        let passed = lines.iter().all(|line| line.verdict != Verdict::Fail);
        let checks: Vec<_> = lines.iter().map(Line::json).collect();
        return report::json(json!({ "passed": passed, "checks": checks }));
    }
    let table = report::table(lines.iter().map(|line| {
        let feed = line.feed.clone().unwrap_or_default();
        [line.verdict.word().to_uppercase(), feed, line.check.to_owned(), line.detail.clone()]
    }));
    let with_fix = |(row, line): (&str, &Line)| match &line.fix {
        Some(fix) => format!("{row}\n      fix: {}\n", one_line(fix)),
        None => format!("{row}\n"),
    };
    table.lines().zip(lines).map(with_fix).collect()
}

impl Line {
    fn new(verdict: Verdict, check: &'static str, detail: impl Into<String>) -> Self {
        Self { verdict, feed: None, check, detail: detail.into(), fix: None }
    }

    fn fault(verdict: Verdict, check: &'static str, fault: &Fault) -> Self {
        Self { fix: fault.fix().map(str::to_owned), ..Self::new(verdict, check, fault.message()) }
    }

    fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    fn of(self, feed: &Feed) -> Self {
        Self { feed: Some(feed.name.clone()), ..self }
    }

    fn json(&self) -> Value {
        let Self { verdict, feed, check, detail, fix } = self;
        json!({ "feed": feed, "check": check, "result": verdict.word(), "detail": detail, "fix": fix })
    }
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Skip => "skip",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}
