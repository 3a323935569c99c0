//! Whether a feed may go on from the stored checkpoint.

use bson::{Bson, Document, doc};
use dispatcher_core::{Fault, ResumeState};
use dispatcher_mongo_link::LinkError;
use mongodb::options::Hint;
use uuid::Uuid;

use crate::checkpoint::{Stored, Unreadable};
use crate::identity::{Feed, Mismatch, NodeIdentity, NodeSettings};
use crate::location::Location;

const RESET: &str = "run `dispatcherd checkpoint reset --to <time>";
const OTHER_FEEDS: &str =
    "(a feed of changes takes --to beginning or now; for queryd, delete the document instead)";
/// The most collections that are searched for a checkpoint's last commit.
const MOST_PARTITIONS: usize = 100;

/// The feed that opens a checkpoint, as far as the store was told.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    pub(crate) feed: Option<Feed>,
    pub(crate) node: Option<NodeSettings>,
    /// With central state, where the checkpoint would be without it.
    pub(crate) home: Option<Location>,
}

/// Why a feed does not use a checkpoint.
pub(crate) struct Refusal {
    pub(crate) fault: Fault,
    /// Whether it is the position in another source, which a reset must not replace by accident.
    pub(crate) is_other_source: bool,
}

impl Reader {
    /// Where the feed stands, after any move by the Node tool. The outer error is a failed call.
    pub(crate) async fn open(
        &self,
        stored: &Stored,
        location: &Location,
        is_reset: bool,
    ) -> Result<Result<Option<ResumeState>, Refusal>, Fault> {
        let refuse = |cause: &str, fix: String, is_other_source| {
            let fault = Fault::fatal(format!("{location} {cause}")).with_fix(fix);
            Err(Refusal {
                fault: fault.with_summary("its checkpoint cannot be used"),
                is_other_source,
            })
        };
        if let Some(place) = stored.moved_to().filter(|_| self.home.is_none()) {
            let fix = "run this feed with the config that has [state], or run `dispatcherd \
                       checkpoint move-back` with that config";
            return Ok(refuse(
                &format!("has moved to the central state in {place}"),
                fix.to_owned(),
                true,
            ));
        }
        let (state, home) = (stored.state(), self.home.as_ref().unwrap_or(location));
        let last = state.as_ref().ok().and_then(Option::as_ref);
        let Some(mismatch) = self.mismatch(stored, &state, home, is_reset).await? else {
            return Ok(state.or_else(|unreadable| {
                let fix = format!("{}, or {RESET}` to replace it {OTHER_FEEDS}", unreadable.fix);
                refuse(&unreadable.cause, fix, false)
            }));
        };
        // That feed may have held its messages for long before it stopped.
        let time = last.and_then(|state| state.progress.time()?.try_to_rfc3339_string().ok());
        let or_time = time.map_or_else(String::new, |time| {
            format!(", or at a time well before that feed's position, which is {time}")
        });
        let first = mismatch.fix.map_or_else(String::new, |fix| format!("{fix}. Otherwise "));
        let force = if mismatch.is_other_source { " --force" } else { "" };
        let fix = format!(
            "{first}give this feed a checkpoint_key of its own, or {RESET}{force}` to replace \
             it; so that no commit is skipped, start at \"beginning\"{or_time} (a feed of \
             changes takes no time)"
        );
        Ok(refuse(&mismatch.cause, fix, mismatch.is_other_source))
    }

    /// The value of the field `feed` to save, for a feed that the Node tool could take over.
    pub(crate) fn node_identity(
        &self,
        database: &str,
        stored: Option<&NodeIdentity>,
    ) -> Option<String> {
        Some(NodeIdentity::text(database, self.feed.as_ref()?, self.node.as_ref()?, stored))
    }

    async fn mismatch(
        &self,
        stored: &Stored,
        state: &Result<Option<ResumeState>, Unreadable>,
        location: &Location,
        is_reset: bool,
    ) -> Result<Option<Mismatch>, Fault> {
        let Some(feed) = &self.feed else { return Ok(None) };
        // A feed that took the lease and halted before its first save has no claim to the document.
        if stored.has_own_state() {
            return Ok(stored.feed().and_then(|stored| feed.mismatch(&stored)));
        }
        let last_token = match state {
            Ok(Some(state)) => state.last_token,
            Err(_) if stored.document.contains_key("feed") => None,
            _ => return Ok(None),
        };
        let mismatch = |cause: String, fix: Option<&str>, is_other_source| {
            Ok(Some(Mismatch { cause, fix: fix.map(str::to_owned), is_other_source }))
        };
        match NodeIdentity::read(&stored.document) {
            Some(Ok(identity)) => {
                return Ok(identity.mismatch(&location.database, feed, self.node.as_ref()));
            }
            Some(Err(why)) => {
                return mismatch(format!("belongs to an unknown feed: {why}"), None, false);
            }
            None => {}
        }
        let adopts = self.node.as_ref().and_then(|node| node.adopt_legacy_checkpoint);
        let adopt = "if it is this feed's, pass --adopt-legacy-checkpoint true";
        // The setting allows adopting a checkpoint. Only a forced reset may overwrite it.
        if let Some(token) = last_token.filter(|_| is_reset || adopts != Some(true))
            && let Some(name) = other_partition(location, &feed.collection, token).await?
        {
            let cause =
                format!("belongs to a feed from collection {name:?}, which holds its last commit");
            return mismatch(cause, Some(adopt).filter(|_| !is_reset), true);
        }
        if adopts == Some(false) {
            let cause =
                "does not say which feed it belongs to, and adopt_legacy_checkpoint is false";
            return mismatch(cause.to_owned(), Some(adopt), false);
        }
        Ok(None)
    }
}

/// Earlier versions of the Node tool saved no identity. This finds the tapeworm partition that has
/// the commit with `token`, unless `own` has it too.
async fn other_partition(
    location: &Location,
    own: &str,
    token: Uuid,
) -> Result<Option<String>, Fault> {
    if has_commit(location, own, token).await? {
        return Ok(None);
    }
    let names = location.call("list the collections", async |checkpoints| {
        let database = checkpoints.client().database(&location.database);
        let partitions = doc! { "name": { "$regex": "^tw_.*_commits$" } };
        database.list_collection_names().filter(partitions).authorized_collections(true).await
    });
    for name in or_default_if_refused(names.await)?.into_iter().take(MOST_PARTITIONS) {
        if name != own && has_commit(location, &name, token).await? {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

async fn has_commit(location: &Location, collection: &str, token: Uuid) -> Result<bool, Fault> {
    let commits = Location { collection: collection.to_owned(), ..location.clone() };
    let found = commits.call("find the checkpoint's last commit", async |commits| {
        let find = commits.find_one(doc! { "token": Bson::from(bson::Uuid::from(token)) });
        // Without the index the server refuses, where it would read the whole collection.
        find.hint(Hint::Keys(doc! { "token": 1 })).projection(doc! { "_id": 0, "token": 1 }).await
    });
    Ok(or_default_if_refused::<Option<Document>>(found.await)?.is_some())
}

/// A missing privilege or index proves nothing about the checkpoint.
fn or_default_if_refused<T: Default>(result: Result<T, LinkError>) -> Result<T, Fault> {
    /// BadValue, IndexNotFound and NoQueryExecutionPlans.
    const UNUSABLE_HINT: [i32; 3] = [2, 27, 291];
    match result {
        Err(error) if error.is_refusal() => Ok(T::default()),
        Err(error) if error.code().is_some_and(|code| UNUSABLE_HINT.contains(&code)) => {
            Ok(T::default())
        }
        result => Ok(result?),
    }
}
