//! A collection whose operations cannot run outside a session.

use std::borrow::Borrow;
use std::time::Duration;

use bson::{Bson, Document};
use mongodb::action::{
    Aggregate, CountDocuments, Delete, Distinct, ExplicitSession, Find, FindOne, FindOneAndDelete,
    FindOneAndReplace, FindOneAndUpdate, InsertMany, InsertOne, ReplaceOne, Update,
};
use mongodb::options::{Collation, Hint, ReturnDocument, UpdateModifications};
use mongodb::{ClientSession, Collection};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A collection from [`Transaction::collection`](crate::Transaction::collection). It has the
/// driver's operations, and each needs the transaction's session before it can be awaited.
///
/// ```
/// # use mongodb::bson::doc;
/// # async fn effect(mut transaction: dispatcher_inbox::Transaction) -> mongodb::error::Result<()> {
/// let invoices = transaction.collection("invoices");
/// invoices.insert_one(doc! { "order": 7 }).session(transaction.session()).await?;
/// # Ok(())
/// # }
/// ```
///
/// Without the session a write would be made again each time that the effect is run, so this does
/// not compile:
///
/// ```compile_fail,E0277
/// # use mongodb::bson::doc;
/// # async fn effect(mut transaction: dispatcher_inbox::Transaction) -> mongodb::error::Result<()> {
/// let invoices = transaction.collection("invoices");
/// invoices.insert_one(doc! { "order": 7 }).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct TransactionCollection<T: Send + Sync>(pub(crate) Collection<T>);

/// An operation that needs `.session(transaction.session())`. That returns the driver's own
/// operation, on which the options that are not repeated here can be set.
#[must_use = "it does nothing until it is given the transaction's session and awaited"]
pub struct NeedsSession<A>(A);

macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) -> $action:ty $(where T: $($bound:path)|+)?;)*) => {
        impl<T: Send + Sync> TransactionCollection<T> {$(
            #[doc = concat!("The driver's [`Collection::", stringify!($name), "`].")]
            pub fn $name(&self, $($argument: $type),*) -> NeedsSession<$action>
            $(where $(T: $bound),+)?
            {
                NeedsSession(self.0.$name($($argument),*))
            }
        )*}
    };
}

operations! {
    insert_one(document: impl Borrow<T>) -> InsertOne<'_> where T: Serialize;
    insert_many(documents: impl IntoIterator<Item = impl Borrow<T>>) -> InsertMany<'_>
        where T: Serialize;
    update_one(filter: Document, update: impl Into<UpdateModifications>) -> Update<'_>;
    update_many(filter: Document, update: impl Into<UpdateModifications>) -> Update<'_>;
    replace_one(filter: Document, replacement: impl Borrow<T>) -> ReplaceOne<'_> where T: Serialize;
    delete_one(filter: Document) -> Delete<'_>;
    delete_many(filter: Document) -> Delete<'_>;
    find(filter: Document) -> Find<'_, T>;
    find_one(filter: Document) -> FindOne<'_, T> where T: DeserializeOwned;
    find_one_and_delete(filter: Document) -> FindOneAndDelete<'_, T> where T: DeserializeOwned;
    find_one_and_update(filter: Document, update: impl Into<UpdateModifications>)
        -> FindOneAndUpdate<'_, T> where T: DeserializeOwned;
    find_one_and_replace(filter: Document, replacement: impl Borrow<T>)
        -> FindOneAndReplace<'_, T> where T: Serialize | DeserializeOwned;
    count_documents(filter: Document) -> CountDocuments<'_>;
    distinct(field: impl AsRef<str>, filter: Document) -> Distinct<'_>;
    aggregate(pipeline: impl IntoIterator<Item = Document>) -> Aggregate<'_>;
}

macro_rules! options {
    ($($(<$generic:ident>)? for $action:ty => $in_session:ty { $($name:ident: $type:ty),* })*) => {$(
        impl<'a $(, $generic: Send + Sync)?> NeedsSession<$action> {
            /// Makes the operation part of the session's transaction.
            pub fn session(self, session: &'a mut ClientSession) -> $in_session {
                self.0.session(session)
            }

            /// The driver's option `comment`.
            pub fn comment(self, value: impl Into<Bson>) -> Self {
                Self(self.0.comment(value.into()))
            }
            $(
                #[doc = concat!("The driver's option `", stringify!($name), "`.")]
                pub fn $name(self, value: $type) -> Self {
                    Self(self.0.$name(value))
                }
            )*
        }
    )*};
}

options! {
    for InsertOne<'a> => InsertOne<'a> {}
    for InsertMany<'a> => InsertMany<'a> { ordered: bool }
    for Update<'a> => Update<'a> {
        upsert: bool, array_filters: Vec<Document>, hint: Hint, collation: Collation
    }
    for ReplaceOne<'a> => ReplaceOne<'a> { upsert: bool, hint: Hint, collation: Collation }
    for Delete<'a> => Delete<'a> { hint: Hint, collation: Collation }
    <T> for Find<'a, T> => Find<'a, T, ExplicitSession<'a>> {
        sort: Document, projection: Document, limit: i64, skip: u64, batch_size: u32,
        hint: Hint, collation: Collation, max_time: Duration
    }
    <T> for FindOne<'a, T> => FindOne<'a, T> {
        sort: Document, projection: Document, skip: u64, hint: Hint, collation: Collation
    }
    <T> for FindOneAndDelete<'a, T> => FindOneAndDelete<'a, T> {
        sort: Document, projection: Document, hint: Hint, collation: Collation
    }
    <T> for FindOneAndUpdate<'a, T> => FindOneAndUpdate<'a, T> {
        upsert: bool, return_document: ReturnDocument, array_filters: Vec<Document>,
        sort: Document, projection: Document, hint: Hint, collation: Collation
    }
    <T> for FindOneAndReplace<'a, T> => FindOneAndReplace<'a, T> {
        upsert: bool, return_document: ReturnDocument, sort: Document, projection: Document,
        hint: Hint, collation: Collation
    }
    for CountDocuments<'a> => CountDocuments<'a> { limit: u64, skip: u64, hint: Hint }
    for Distinct<'a> => Distinct<'a> { collation: Collation }
    for Aggregate<'a> => Aggregate<'a, ExplicitSession<'a>> { hint: Hint, collation: Collation }
}
