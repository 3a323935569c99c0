//! A position belongs to one replica set and one set of shards.

use bson::{Document, doc};
use dispatcher_testkit::{
    Commit, Consumer, Feed, Ledger, Mongo, MongoOptions, Rabbit, commits_collection,
};

use super::{
    HOUR, Mode, assert_halts, insert_many, stop, use_narrow_user, wait_for_save, write_backdated,
};
use crate::program::run;

/// A feed whose user has only `find` and `changeStream` on the commits, and its checkpoint.
async fn feed_of_a_narrow_user(options: MongoOptions) -> (Mongo, Feed, Consumer) {
    let (mongo, rabbit) = tokio::join!(Mongo::start(options.auth()), Rabbit::shared());
    let mut feed = Mode::ChangeStream.feed(&mongo, rabbit).await;
    use_narrow_user(&mongo, &mut feed).await;
    let consumer = rabbit.consume(&feed.queue);
    (mongo, feed, consumer)
}

/// Leaves a checkpoint whose token is no event's, and which the server therefore cannot check.
async fn idle_and_stop(feed: &Feed) {
    let daemon = feed.start().await;
    wait_for_save(feed).await;
    stop(&daemon).await;
}

/// Starts the feed, and asserts that everything arrives after this many replays.
async fn catch_up(feed: &Feed, ledger: &Ledger, consumer: &Consumer, replays: f64) {
    let daemon = feed.start().await;
    ledger.assert_delivered(consumer).await;
    ledger.insert(&feed.commits, ledger.draft()).await;
    ledger.assert_delivered(consumer).await;
    assert_eq!(daemon.metric("replays_total").await, replays);
    stop(&daemon).await;
}

fn with_short_delays(options: MongoOptions) -> MongoOptions {
    // A change is passed on once every shard has reached its time, and an idle one does so by no-ops.
    let options = options.arg("--setParameter=periodicNoopIntervalSecs=1");
    options.arg("--setParameter=orphanCleanupDelaySecs=0")
}

async fn sharded_feed(options: MongoOptions) -> (Mongo, Feed, Consumer) {
    let (mongo, rabbit) = tokio::join!(Mongo::start(with_short_delays(options)), Rabbit::shared());
    let feed = Mode::ChangeStream.feed(&mongo, rabbit).await;
    let consumer = rabbit.consume(&feed.queue);
    (mongo, feed, consumer)
}

/// Moves all of the commits, as one chunk, to this shard.
async fn move_commits(mongo: &Mongo, feed: &Feed, shard: &str) {
    // A sharded collection's unique indexes must begin with the shard key.
    let _ = feed.commits.drop_index("id_1").await;
    let name = feed.commits.namespace().to_string();
    mongo.admin(doc! { "shardCollection": &name, "key": { "streamId": 1 } }).await;
    mongo.admin(doc! { "moveChunk": name, "find": { "streamId": "" }, "to": shard, "_waitForDelete": true }).await;
}

#[tokio::test]
async fn a_restore_is_replayed_for_a_user_who_may_read_neither_the_config_nor_the_oplog() {
    let (mongo, feed, consumer) = feed_of_a_narrow_user(MongoOptions::new()).await;
    let ledger = Ledger::new(3);
    for _ in 0..2 {
        idle_and_stop(&feed).await;
        write_backdated(&feed, &ledger, 10, 2 * HOUR).await;
        mongo.restore("rs").await;

        run(&feed, &["check"]).await.assert(0, &["its position is lost"]);
        catch_up(&feed, &ledger, &consumer, 1.0).await;
    }
    mongo.restart().await;
    catch_up(&feed, &ledger, &consumer, 0.0).await;
}

#[tokio::test]
async fn a_restore_is_noticed_from_a_checkpoint_that_has_only_the_sets_name() {
    let (mongo, feed, consumer) = feed_of_a_narrow_user(MongoOptions::new()).await;
    idle_and_stop(&feed).await;
    let unnamed = doc! { "$set": { "dispatcherd.state.progress.origin": "rs" } };
    feed.checkpoints().update_one(Document::new(), unnamed).await.unwrap();
    let ledger = Ledger::new(3);
    ledger.write(&feed.commits, 10).await;
    mongo.restore("rs").await;

    catch_up(&feed, &ledger, &consumer, 1.0).await;
}

#[tokio::test]
async fn a_server_that_hides_the_sets_id_halts_the_feed_until_one_action_is_granted() {
    let (mongo, feed, consumer) = feed_of_a_narrow_user(MongoOptions::new().test_commands()).await;
    let refusal = doc! { "failCommands": ["ping"], "errorCode": 8000 };
    mongo
        .admin(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": refusal })
        .await;
    assert_halts(&feed, &["a restore would go unnoticed", "replSetGetConfig"]).await;

    let privilege = doc! { "resource": { "cluster": true }, "actions": ["replSetGetConfig"] };
    mongo.admin(doc! { "grantPrivilegesToRole": "narrow", "privileges": [privilege] }).await;
    catch_up(&feed, &Ledger::new(1), &consumer, 0.0).await;
}

#[tokio::test]
async fn a_primary_that_steps_down_while_it_is_asked_for_the_sets_id_is_asked_again() {
    let (mongo, feed, _) = feed_of_a_narrow_user(MongoOptions::new().test_commands()).await;
    let stepdown = doc! { "failCommands": ["ping"], "errorCode": 11602 };
    let fail = |mode| doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &stepdown };
    mongo.admin(fail("alwaysOn")).await;
    let daemon = feed.spawn();
    daemon.wait_for_output("cannot read the replica set's state").await;

    mongo.admin(fail("off")).await;

    daemon.wait_until_ready().await;
}

#[tokio::test]
async fn a_narrow_user_knows_the_collection_from_its_first_commit_and_halts_before_that() {
    let (mongo, feed, consumer) = feed_of_a_narrow_user(MongoOptions::new().small_oplog()).await;
    let ledger = Ledger::new(3);
    run(&feed, &["check"]).await.assert(0, &["WARN", "listCollections"]);
    stop(&feed.start().await).await;
    mongo.roll_oplog().await;
    assert_halts(&feed, &["may have been replaced", "listCollections"]).await;

    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    catch_up(&feed, &ledger, &consumer, 0.0).await;
    write_backdated(&feed, &ledger, 3, 2 * HOUR).await;
    mongo.roll_oplog().await;
    catch_up(&feed, &ledger, &consumer, 1.0).await;

    feed.commits.drop().await.unwrap();
    commits_collection(&feed.database, feed.commits.name()).await;
    mongo.roll_oplog().await;
    assert_halts(&feed, &["not the collection that the position belongs to"]).await;
}

#[tokio::test]
async fn a_narrow_user_behind_a_router_needs_one_more_action_only_before_version_8() {
    let options = with_short_delays(MongoOptions::new().sharded());
    let (mongo, feed, consumer) = feed_of_a_narrow_user(options).await;
    let build = mongo.admin(doc! { "buildInfo": 1 }).await;
    if build.get_array("versionArray").unwrap()[0].as_i32().unwrap() < 8 {
        assert_halts(&feed, &["listShards"]).await;
        let privilege = doc! { "resource": { "cluster": true }, "actions": ["listShards"] };
        mongo.admin(doc! { "grantPrivilegesToRole": "narrow", "privileges": [privilege] }).await;
    }
    let ledger = Ledger::new(3);
    idle_and_stop(&feed).await;
    ledger.write(&feed.commits, 10).await;

    catch_up(&feed, &ledger, &consumer, 0.0).await;
}

#[tokio::test]
async fn a_restored_shard_is_replayed() {
    let (mongo, feed, consumer) = sharded_feed(MongoOptions::new().spare_shard()).await;
    let ledger = Ledger::new(3);
    // The second time, the shard's oplog has no event of the feed to be recognised by.
    for _ in 0..2 {
        idle_and_stop(&feed).await;
        ledger.write(&feed.commits, 10).await;
        mongo.restore("shard0").await;

        let daemon = feed.start().await;
        ledger.assert_delivered(&consumer).await;
        assert_eq!(daemon.metric("replays_total").await, 1.0);
        stop(&daemon).await;
    }
    for _ in 0..2 {
        catch_up(&feed, &ledger, &consumer, 0.0).await;
    }
}

/// Before 8.0 the server does not report this loss.
#[tokio::test]
async fn the_commits_of_a_shard_that_came_and_went_under_a_stopped_feed_are_replayed() {
    let (mongo, feed, consumer) = sharded_feed(MongoOptions::new().spare_shard()).await;
    let ledger = Ledger::new(3);
    stop(&feed.start().await).await;
    mongo.add_spare_shard().await;
    move_commits(&mongo, &feed, "shard1").await;
    ledger.write(&feed.commits, 10).await;
    move_commits(&mongo, &feed, "shard0").await;
    mongo.remove_shard("shard1").await;

    catch_up(&feed, &ledger, &consumer, 1.0).await;
}

#[tokio::test]
async fn a_collection_that_is_archived_during_its_replay_halts_the_feed_whatever_the_user_may_ask()
{
    let (mongo, mut feed, _) = feed_of_a_narrow_user(MongoOptions::new()).await;
    let narrow = mongo.uri_as("narrow", "secret");
    for (uri, archive) in [(narrow, "first"), (mongo.uri(), "second")] {
        Ledger::new(12).write(&feed.commits, 12).await;
        run(feed.set("mongodb.uri", uri), &["checkpoint", "reset", "--to=beginning"])
            .await
            .assert(0, &[]);
        let (from, to) = (feed.commits.namespace(), format!("{}.{archive}", feed.database.name()));
        mongo.admin(doc! { "renameCollection": from.to_string(), "to": to }).await;
        commits_collection(&feed.database, feed.commits.name()).await;

        for _ in 0..2 {
            run(&feed, &[]).await.assert(1, &["not the collection that the position belongs to"]);
        }
    }
    mongo.restore("rs").await;
    assert_halts(&feed, &["renamed to \"second\""]).await;
}

#[tokio::test]
async fn an_added_shard_changes_nothing_and_a_removed_one_halts_a_sharded_collection() {
    let (mongo, feed, consumer) = sharded_feed(MongoOptions::new().spare_shard()).await;
    let ledger = Ledger::new(3);
    stop(&feed.start().await).await;
    write_backdated(&feed, &ledger, 3, 2 * HOUR).await;
    mongo.add_spare_shard().await;
    move_commits(&mongo, &feed, "shard1").await;
    ledger.write(&feed.commits, 3).await;
    catch_up(&feed, &ledger, &consumer, 0.0).await;
    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);

    ledger.write(&feed.commits, 3).await;
    move_commits(&mongo, &feed, "shard0").await;
    mongo.remove_shard("shard1").await;
    assert_halts(&feed, &["is sharded", "checkpoint reset --to beginning", "replay_lookback"])
        .await;

    run(&feed, &["checkpoint", "reset", "--to", "beginning"]).await.assert(0, &[]);
    catch_up(&feed, &ledger, &consumer, 0.0).await;
}

/// Before 8.0 the server does not report this loss.
#[tokio::test]
async fn the_commits_of_a_removed_shard_are_replayed() {
    let (mongo, feed, consumer) = sharded_feed(MongoOptions::new().sharded()).await;
    let (ledger, [home, away]) = (Ledger::new(3), mongo.shards_of(feed.database.name()).await);
    move_commits(&mongo, &feed, away).await;
    stop(&feed.start().await).await;
    ledger.write(&feed.commits, 10).await;
    move_commits(&mongo, &feed, home).await;
    mongo.remove_shard(away).await;

    run(&feed, &["check"]).await.assert(0, &["its position is lost", "removed"]);
    catch_up(&feed, &ledger, &consumer, 1.0).await;
}

#[tokio::test]
async fn a_collection_replaced_behind_a_router_halts_the_feed() {
    let (_mongo, feed, _) = sharded_feed(MongoOptions::new().spare_shard()).await;
    let daemon = feed.start().await;
    insert_many(&feed, vec![Commit::new("s", 0).build()]).await;
    feed.commits.aggregate([doc! { "$out": feed.commits.name() }]).await.unwrap();

    assert_eq!(daemon.wait().await.code(), Some(1));
    assert_halts(&feed, &["a rename or $out replaced it"]).await;
}
