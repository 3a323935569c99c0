//! What the stored commits can prove about those that a feed has not sent.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{
    CollectionId, Coverage, DocumentId, Fault, Gap, History, OutboxFields, Position, RECENT,
    Stored, Survey,
};

use crate::collection::{Collection, View};
use crate::index::Index;
use crate::layout::Layout;
use crate::{commit, span};

const SEARCH_BYTES: usize = 256 << 10;

/// The collection's id and its newest commit. They are read before the position is taken, so any
/// change in between causes a longer replay or a halt, and never a loss.
pub(crate) async fn history(commits: &Collection) -> Result<History, Fault> {
    let mut history = History::default();
    history.collection = commits.catalog.id().await?;
    let (mut latest, find) = (commits.at(View::Latest), doc! { "projection": { "_id": 1 } });
    match latest.first(Index::Newest, find).await? {
        None => history.commits = Some([].into()),
        Some(newest) if let Some(id) = DocumentId::of(&newest) => {
            history.note_commit(id, Default::default());
        }
        Some(_) => {}
    }
    Ok(history)
}

/// See [`Source::survey`](dispatcher_core::Source::survey). `outbox` is `None` for an event store.
pub(crate) async fn survey(
    commits: &Collection,
    now: Position,
    gap: Option<&Gap>,
    outbox: Option<&OutboxFields>,
) -> Result<Survey, Fault> {
    let deployment = commits.catalog.link.deployment().await?;
    let mut commits = commits.at(View::After(now.time.min(deployment.time)));
    let mut survey = Survey::new(now);
    if let Some(gap) = gap {
        let is_restored = deployment.recognize(&gap.position).is_err();
        survey.coverage = coverage(&mut commits, gap, is_restored).await?;
        let age = deployment.time.seconds.saturating_sub(gap.position.time.seconds);
        let may_have_rolled = !matches!(survey.coverage, Coverage::After(_));
        let layout = Layout::read(&commits.catalog).await?;
        if let Some(why) = layout.deletion_within(Duration::from_secs(age.into()), may_have_rolled)
        {
            survey.coverage = Coverage::Unidentified(format!(
                "{} {why}, so MongoDB may have deleted {}s that were not sent",
                commits.catalog, commits.catalog.noun
            ));
        }
        // A user who may not list the collections knows the id only from the feed's own events.
        if let (CollectionId::Unknown, CollectionId::Known { uuid }) =
            (survey.now.history.collection, gap.position.history.collection)
            && commits.catalog.has_id(uuid).await?
        {
            survey.now.history.collection = CollectionId::Known { uuid };
        }
    }
    if gap.is_none() || matches!(survey.coverage, Coverage::Unordered(_)) {
        let recent =
            deployment.time.to_datetime().saturating_add_millis(-(RECENT.as_millis() as i64));
        survey.stored = if !has_any(&mut commits, Document::new()).await? {
            Stored::Nothing
        } else if has_older(&mut commits, recent, outbox).await? {
            Stored::Older
        } else {
            Stored::Recent
        };
    }
    Ok(survey)
}

/// Whether a document is from before `time`, or has no time. If any is, it is nearly always the first.
async fn has_older(
    commits: &mut Collection,
    time: DateTime,
    outbox: Option<&OutboxFields>,
) -> Result<bool, Fault> {
    let Some(fields) = outbox else { return has_any(commits, span::older_than(time)).await };
    let mut cursor = commits.cursor();
    let mut page = commits.open(&mut cursor, Index::Oldest, Document::new()).await?;
    loop {
        let is_older = page.iter().any(|it| fields.time_of(Fields::of(it)) < Some(time));
        if is_older || !cursor.is_open() {
            return Ok(is_older);
        }
        page = commits.more(&mut cursor, SEARCH_BYTES).await?;
    }
}

async fn has_any(commits: &mut Collection, filter: Document) -> Result<bool, Fault> {
    let find = doc! { "filter": filter, "projection": { "_id": 1 } };
    Ok(commits.first(Index::Oldest, find).await?.is_some())
}

async fn coverage(
    commits: &mut Collection,
    gap: &Gap,
    is_restored: bool,
) -> Result<Coverage, Fault> {
    let (catalog, history) = (commits.catalog.clone(), &gap.position.history);
    let was_empty = history.commits.as_deref().is_some_and(<[_]>::is_empty);
    catalog.refuse_renamed(history.collection).await?;
    match history.collection {
        CollectionId::Missing => Ok(Coverage::Everything),
        CollectionId::Known { uuid } if catalog.has_id(uuid).await? => {
            if was_empty {
                Ok(Coverage::Everything)
            } else {
                by_storage_order(commits, gap).await
            }
        }
        CollectionId::Known { uuid } if !is_restored => Err(catalog.replaced_since(uuid).await?),
        _ if is_restored && was_empty => Ok(Coverage::Everything),
        CollectionId::Known { .. } => Ok(Coverage::Unordered(format!(
            "{catalog} was restored from a dump, which does not keep the order of its {}s",
            catalog.noun
        ))),
        _ if history.commits.is_some() => Ok(Coverage::Unidentified(format!(
            "the id of {catalog} was not known, so it may have been replaced (to avoid this in \
             future, grant the MongoDB user the action listCollections on the database)"
        ))),
        // A checkpoint of format 1, or of the Node tool. Its last commit is all that it knows.
        _ => Ok(match by_storage_order(commits, gap).await? {
            Coverage::Unordered(why) => Coverage::Unidentified(why),
            _ if is_restored => Coverage::Unidentified(format!(
                "{catalog} was restored, and the checkpoint does not say which collection it was"
            )),
            coverage => coverage,
        }),
    }
}

async fn by_storage_order(commits: &mut Collection, gap: &Gap) -> Result<Coverage, Fault> {
    let catalog = commits.catalog.clone();
    let noun = catalog.noun;
    let unordered = |why: String| Ok(Coverage::Unordered(format!("{catalog} {why}")));
    if catalog.is_sharded().await? {
        return unordered(format!("is sharded, so its {noun}s are not stored in one order"));
    }
    let lookups: Vec<_> = match &gap.position.history.commits {
        Some(known) => (known.iter().filter_map(|commit| commit::queryable(&commit.id)))
            .map(|id| (Index::Id, doc! { "_id": { "$eq": id } }))
            .collect(),
        None => Vec::from_iter(
            gap.last_token.map(|token| (Index::Token, span::with_token(token, token))),
        ),
    };
    if lookups.is_empty() {
        return unordered(format!("has no {noun} that the checkpoint names as delivered"));
    }
    for (index, filter) in lookups {
        let find = doc! { "filter": filter, "projection": { "_id": 1 }, "showRecordId": true };
        let Some(found) = commits.first(index, find).await? else { continue };
        // Only an ordinary collection numbers its records as they come.
        if found.get_i64("$recordId").is_err() {
            return unordered(format!(
                "is clustered, so its {noun}s are stored in the order of their _id"
            ));
        }
        if let Some(id) = DocumentId::of(&found) {
            return Ok(Coverage::After(id));
        }
    }
    unordered(format!("no longer holds the last {noun} that was delivered"))
}
