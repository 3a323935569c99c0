//! Tries what the feeds need, with the code that they run, and changes nothing.

mod feed;
mod outbox;

use dispatcher_config::{Finding, Target, Verdict, format_duration};
use dispatcher_core::Fault;
use dispatcher_mongo_link::{Deployment, Privileges};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::adapters::PublisherCheck;
use crate::backlog::between;
use crate::feed::Feed;
use crate::feeds::{CONCURRENCY, Feeds};

impl Feeds {
    /// Tests the servers, privileges, indexes, checkpoints and destinations. The findings that are
    /// about all feeds come first.
    ///
    /// # Errors
    ///
    /// A publisher's config is missing or wrong. What a server refuses is a finding instead.
    pub async fn check(&self) -> Result<Vec<Finding>, Fault> {
        self.validate_publishers()?;
        let count = self.feeds.len();
        let config = Finding::new(
            Verdict::Ok,
            "config",
            format!("{count} feed{}", if count == 1 { "" } else { "s" }),
        );
        let (mongodb, publishers) = tokio::join!(self.check_mongodb(), self.check_publishers());
        let mut findings = [vec![config], mongodb, publishers?].concat();
        if count == 0 {
            let detail = "no database that the MongoDB user may see matches the patterns";
            findings.push(Finding::new(Verdict::Warn, "discovery", detail));
        }
        for (name, fault) in &self.refused {
            findings.push(Finding::of_fault(Verdict::Fail, "discovery", fault));
            findings.last_mut().into_iter().for_each(|finding| finding.feed = Some(name.clone()));
        }
        findings.sort_by(|a, b| a.feed.cmp(&b.feed));
        Ok(findings)
    }

    async fn check_mongodb(&self) -> Vec<Finding> {
        let (mut shared, deployment) = self.mongo.check("dispatcherd").await;
        let Some(deployment) = deployment else { return shared };
        shared.push(self.check_oplog_window(&deployment).await);
        let privileges = Privileges::read(&self.mongo).await;
        let checked = self.for_each(|feed| feed::check(feed, &privileges)).await;
        shared.extend(checked.into_iter().flat_map(|(_, findings)| findings));
        shared
    }

    async fn check_oplog_window(&self, deployment: &Deployment) -> Finding {
        let window = if deployment.sharded {
            Err("each shard has an oplog of its own".to_owned())
        } else {
            self.mongo.oplog_start().await.map_err(|error| error.to_string())
        };
        let (verdict, window) = window.map_or_else(
            |why| (Verdict::Skip, why),
            |oldest| {
                let window =
                    format_duration(between(oldest.to_datetime(), deployment.time.to_datetime()));
                (
                    Verdict::Ok,
                    format!(
                        "{window}; a feed that is down for longer loses its position, and needs \
                         a replay"
                    ),
                )
            },
        );
        Finding::new(verdict, "oplog window", window)
    }

    /// The feeds of a publisher whose server fails are not tried.
    async fn check_publishers(&self) -> Result<Vec<Finding>, Fault> {
        let mut findings = Vec::new();
        let mut rest: Vec<&Feed> = self.feeds.iter().collect();
        if let (None, Some(example)) = (rest.first(), self.with_examples().next()) {
            findings.extend(example.check_publisher(&Target::Feed, PublisherCheck::Server).await?);
        }
        while let Some(&first) = rest.first() {
            let kind = std::mem::discriminant(&first.publisher);
            let feeds: Vec<_> = rest
                .extract_if(.., |feed| std::mem::discriminant(&feed.publisher) == kind)
                .collect();
            let server = first.check_publisher(&Target::Feed, PublisherCheck::Server).await?;
            let has_failed = server.as_ref().is_some_and(|finding| finding.result == Verdict::Fail);
            findings.extend(server);
            let checks: Vec<_> =
                feeds.into_iter().filter(|_| !has_failed).map(feed::check_publisher).collect();
            findings.extend(stream::iter(checks).buffered(CONCURRENCY).try_concat().await?);
        }
        Ok(findings)
    }
}
