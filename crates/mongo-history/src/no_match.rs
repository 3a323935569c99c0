//! Whether any stored commit matches what an operator asked for, and what is stored instead.

use bson::{DateTime, Document, RawDocument, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{Commit, Fault, OutboxFields, token_time};

use crate::collection::Collection;
use crate::index::Index;
use crate::span::{self, Span};
use crate::stream_filter;

/// How much of a stored id a message quotes.
const MAX_ID_CHARS: usize = 100;

/// Fails with the cause unless a commit is in `span`, and of `stream` if one is given.
pub(crate) async fn require_match(
    commits: &mut Collection,
    span: Span,
    stream: Option<&str>,
) -> Result<(), Fault> {
    let catalog = commits.catalog.clone();
    let Some(newest) =
        commits.first(Index::Newest, doc! { "projection": { "streamId": 1 } }).await?
    else {
        return Err(Fault::fatal(format!("{catalog} holds no commits"))
            .with_fix("check the feed's database and collection"));
    };
    let Some(id) = stream else { return require_in_span(commits, span).await };
    let of_stream = stream_filter::of(id);
    let mut in_span = span.filter();
    in_span.extend(of_stream.clone());
    if has_any(commits, Index::Stream, in_span).await? {
        return Ok(());
    }
    if has_any(commits, Index::Stream, of_stream.clone()).await? {
        let times = times(commits, Index::Stream, of_stream, "commitSequence").await?;
        return Err(outside(span, &format!("the stream {id:?}"), &times));
    }
    let example = Commit::read(&newest).stream_id().map_or(String::new(), |id| {
        format!(", such as {:?}", String::from_iter(id.text().chars().take(MAX_ID_CHARS)))
    });
    Err(Fault::fatal(format!("{catalog} has no stream {id:?}"))
        .with_fix(format!("give the id exactly as a message's header streamId shows it{example}")))
}

/// Fails unless a commit matches `filter`, which selects a range of the stream `id`.
pub(crate) async fn require_in_sequence(
    commits: &mut Collection,
    id: &str,
    filter: Document,
) -> Result<(), Fault> {
    if has_any(commits, Index::Stream, filter).await? {
        return Ok(());
    }
    let find = doc! {
        "filter": stream_filter::of(id), "sort": { "commitSequence": -1 },
        "projection": { "commitSequence": 1 },
    };
    let last = commits.first(Index::Stream, find).await?;
    let last = last.and_then(|last| Commit::read(&last).sequence());
    let last = last.map(|last| format!("; its last commitSequence is {last}")).unwrap_or_default();
    Err(Fault::fatal(format!("the stream {id:?} has no commit in that range{last}"))
        .with_fix("check --sequence, and any --since or --until"))
}

/// Fails with the cause if an outbox is empty, or if its documents have no time that `span` could
/// select by.
pub(crate) async fn require_outbox_match(
    outbox: &mut Collection,
    span: Span,
    fields: &OutboxFields,
) -> Result<(), Fault> {
    let catalog = outbox.catalog.clone();
    let Some(newest) = outbox.first(Index::Newest, Document::new()).await? else {
        return Err(Fault::fatal(format!("{catalog} holds no documents")).with_fix(
            "check the feed's database and collection; with after_delivery = \"delete\", a \
             delivered document cannot be replayed",
        ));
    };
    if span.since.or(span.until).is_some() && fields.time_of(Fields::of(&newest)).is_none() {
        return Err(Fault::fatal(format!("the documents of {catalog} have no time")).with_fix(
            "leave out --since and --until, or set outbox.order to a field that holds a date or a \
             timestamp",
        ));
    }
    Ok(())
}

async fn require_in_span(commits: &mut Collection, span: Span) -> Result<(), Fault> {
    if span.since.is_none() && span.until.is_none() {
        return Ok(());
    }
    let mut kinds = vec![
        (Index::Token, span::with_token(span.lowest_token(), span.highest_token())),
        (Index::Date, span::dated(span.since.unwrap_or(DateTime::MIN), span.last_date())),
    ];
    kinds.extend(span.since.is_none().then(|| (Index::Date, span::undated())));
    for (index, filter) in kinds {
        if has_any(commits, index, filter).await? {
            return Ok(());
        }
    }
    let dated = doc! { "createDateTime": { "$gte": DateTime::MIN } };
    let times = times(commits, Index::Date, dated, "createDateTime").await?;
    Err(outside(span, &commits.catalog.to_string(), &times))
}

async fn has_any(commits: &mut Collection, index: Index, filter: Document) -> Result<bool, Fault> {
    Ok(commits.first(index, doc! { "filter": filter, "projection": { "_id": 1 } }).await?.is_some())
}

/// The times of the first and the last commit by `field`, as the end of a sentence.
async fn times(
    commits: &mut Collection,
    index: Index,
    filter: Document,
    field: &str,
) -> Result<String, Fault> {
    let mut times = Vec::new();
    for direction in [1, -1] {
        let find = doc! {
            "filter": &filter, "sort": { field: direction },
            "projection": { "token": 1, "createDateTime": 1 },
        };
        times.extend(commits.first(index, find).await?.as_deref().and_then(time_of).map(show));
    }
    Ok(match times.as_slice() {
        [first, last] => format!("; its first commit is from {first}, and its last from {last}"),
        _ => String::new(),
    })
}

fn time_of(commit: &RawDocument) -> Option<DateTime> {
    let commit = Commit::read(commit);
    commit.token().map(token_time).or(commit.created())
}

fn outside(span: Span, what: &str, times: &str) -> Fault {
    let since = span.since.map(|time| format!(" from {}", show(time))).unwrap_or_default();
    let until = span.until.map(|time| format!(" until {}", show(time))).unwrap_or_default();
    Fault::fatal(format!("{what} has no commit{since}{until}{times}"))
        .with_fix("check --since and --until, and their time zone")
}

fn show(time: DateTime) -> String {
    time.try_to_rfc3339_string().unwrap_or_else(|_| time.to_string())
}
