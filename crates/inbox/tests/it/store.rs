//! Each operation, on our documents and on the Go package's.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use bson::{Bson, doc};
use dispatcher_inbox::{Claim, ErrorKind, MAX_PAYLOAD_BYTES};
use dispatcher_testkit::eventually;
use futures_util::future::join_all;

use crate::fixture::{EVENT, HOUR, Inbox, WRITERS, ago, go_message, text, with};

#[tokio::test]
async fn a_message_is_claimed_once_and_then_acked() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        inbox.store.append("other", b"not this").await.unwrap();
        let id = inbox.append_as(writer, "a").await;

        let claim = inbox.claim().await;
        let message = claim.message();
        assert_eq!((message.id, &*message.event, text(&claim)), (id, EVENT, "a"));
        assert_eq!(message.retry_count, 0);
        assert!(message.timestamp > SystemTime::now() - HOUR);
        assert_eq!(inbox.status(id).await, "inflight");
        inbox.assert_none_due().await;

        inbox.store.ack(&claim).await.unwrap();
        let acked = inbox.stored(id).await;
        assert!(
            acked.get_str("status").unwrap() == "acked" && acked.get_datetime("acked_at").is_ok()
        );
        inbox.store.ack(&claim).await.unwrap();
        assert_eq!(inbox.stored(id).await, acked);
        inbox.assert_none_due().await;
    }
}

#[tokio::test]
async fn a_nacked_message_is_counted_and_keeps_its_place() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let first = inbox.append_as(writer, "a").await;
        inbox.append_as(writer, "b").await;
        inbox.store.nack(&inbox.claim().await).await.unwrap();
        assert!(!inbox.stored(first).await.contains_key("inflight_at"));

        let again = inbox.claim().await;
        assert_eq!((again.id(), again.message().retry_count), (first, 1));
    }
}

#[tokio::test]
async fn a_delayed_message_lets_others_pass_and_comes_back_when_due() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let never = inbox.append_as(writer, "never").await;
        let soon = inbox.append_as(writer, "soon").await;
        inbox.store.nack_after(&inbox.claim().await, Duration::MAX).await.unwrap();
        let (claim, delay) = (inbox.claim().await, Duration::from_millis(300));
        let nacked = std::time::Instant::now();
        inbox.store.nack_after(&claim, delay).await.unwrap();

        assert_eq!(inbox.claim().await.id(), soon);
        // The server's dates are whole milliseconds.
        assert!(nacked.elapsed() >= delay - Duration::from_millis(1));
        inbox.assert_none_due().await;
        assert_eq!(inbox.status(never).await, "pending");
    }
}

#[tokio::test]
async fn extending_a_claim_renews_its_time_and_its_fence() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let id = inbox.append_as(writer, "a").await;
        let mut claim = inbox.claim().await;
        let mut before = claim.clone();
        let claimed_at = *inbox.stored(id).await.get_datetime("inflight_at").unwrap();
        eventually("a later time", async || {
            inbox.store.extend(&mut claim).await.unwrap();
            *inbox.stored(id).await.get_datetime("inflight_at").unwrap() > claimed_at
        })
        .await;

        inbox.store.extend(&mut claim).await.unwrap();
        assert_eq!(
            inbox.store.extend(&mut before).await.unwrap_err().kind(),
            ErrorKind::StaleClaim
        );
        assert_eq!(inbox.store.ack(&before).await.unwrap_err().kind(), ErrorKind::StaleClaim);
        inbox.store.ack(&claim).await.unwrap();
    }
}

#[tokio::test]
async fn a_batch_comes_in_order_and_its_ack_names_the_stale_claims() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        for name in ["a", "b", "c", "d"] {
            inbox.append_as(writer, name).await;
        }
        assert!(inbox.store.fetch_batch(EVENT, 0).await.unwrap().is_empty());
        let mut claims = inbox.store.fetch_batch(EVENT, 3).await.unwrap();
        claims.extend(inbox.store.fetch_batch(EVENT, usize::MAX).await.unwrap());
        assert_eq!(claims.iter().map(text).collect::<Vec<_>>(), ["a", "b", "c", "d"]);
        assert!(inbox.store.fetch_batch(EVENT, 3).await.unwrap().is_empty());

        inbox.expire(claims[1].id()).await;
        let taken = inbox.claim().await;
        assert_eq!(inbox.store.ack_batch(&claims).await.unwrap(), [taken.id()]);
        let stats = inbox.store.stats(None).await.unwrap();
        assert_eq!((stats.acked, stats.inflight), (3, 1));
        assert_eq!(inbox.store.ack_batch(&[taken]).await.unwrap(), []);
        assert_eq!(inbox.store.ack_batch(&[]).await.unwrap(), []);
    }
}

#[tokio::test]
async fn the_largest_payloads_pass_and_a_batch_is_bounded_in_bytes() {
    let inbox = Inbox::new().await;
    let payload = vec![7; MAX_PAYLOAD_BYTES];
    inbox.store.append(EVENT, &payload).await.unwrap();
    inbox.store.append_unique(EVENT, "key", &payload).await.unwrap();

    let batch = inbox.store.fetch_batch(EVENT, 10).await.unwrap();
    assert_eq!(batch.len(), 1);
    for claim in batch.into_iter().chain([inbox.claim().await]) {
        assert!(claim.message().data == payload);
        inbox.store.ack(&claim).await.unwrap();
    }
}

#[tokio::test]
async fn each_of_several_concurrent_producers_keeps_its_order() {
    let inbox = Inbox::new().await;
    let produce = async |producer: u8| {
        let mut ids = Vec::new();
        for number in 0..100 {
            ids.push(inbox.store.append(EVENT, &[producer, number]).await.unwrap());
        }
        ids
    };
    let appended = join_all((0..4).map(produce)).await;

    let mut claims = Vec::new();
    while claims.len() < 400 {
        claims.push(inbox.claim().await);
        claims.extend(inbox.store.fetch_batch(EVENT, 9).await.unwrap());
    }
    for (producer, ids) in (0..).zip(appended) {
        let own = claims.iter().filter(|claim| claim.message().data[0] == producer);
        assert_eq!(own.map(Claim::id).collect::<Vec<_>>(), ids);
    }
    let turns =
        claims.windows(2).filter(|two| two[0].message().data[0] != two[1].message().data[0]);
    assert!(turns.count() > 10, "the producers did not overlap");
}

#[tokio::test]
async fn racing_workers_never_claim_the_same_message() {
    let inbox = Inbox::new().await;
    inbox.messages.insert_many((0..600).map(|_| go_message(""))).await.unwrap();
    let drain = async |size: usize| {
        let mut ids = Vec::new();
        loop {
            let claims = match size {
                1 => Vec::from_iter(inbox.store.fetch(EVENT).await.unwrap()),
                _ => inbox.store.fetch_batch(EVENT, size).await.unwrap(),
            };
            if claims.is_empty() {
                return ids;
            }
            ids.extend(claims.iter().map(Claim::id));
        }
    };
    let ids = join_all([1, 1, 1, 7, 7, 20].map(drain)).await.concat();
    assert_eq!((ids.len(), ids.iter().collect::<HashSet<_>>().len()), (600, 600));
}

#[tokio::test]
async fn a_key_is_stored_once_for_an_event_whatever_the_race_or_status() {
    let inbox = Inbox::new().await;
    let append = async |event, data| inbox.store.append_unique(event, "$key", data).await.unwrap();
    let racers = join_all([(); 8].map(|()| append(EVENT, b"a"))).await;
    assert_eq!(racers.iter().filter(|racer| !racer.duplicate).count(), 1);
    assert!(racers.iter().all(|racer| racer.id == racers[0].id));

    inbox.store.ack(&inbox.claim().await).await.unwrap();
    let acked = inbox.stored(racers[0].id).await;
    assert!(append(EVENT, b"b").await.duplicate);
    assert_eq!(inbox.stored(racers[0].id).await, acked);
    assert!(!append("other", b"a").await.duplicate);
}

#[tokio::test]
async fn a_name_that_looks_like_an_expression_is_only_a_name() {
    let inbox = Inbox::new().await;
    let event = "$stream.deleted.event";
    inbox.store.append(event, b"").await.unwrap();
    inbox.store.append_unique(event, "$$NOW", b"").await.unwrap();
    let claims = inbox.store.fetch_batch(event, 5).await.unwrap();
    assert_eq!(claims.iter().map(|it| &it.message().event).collect::<Vec<_>>(), [event; 2]);
}

#[tokio::test]
async fn stats_count_each_status_for_one_event_or_all() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        assert_eq!(inbox.store.stats(None).await.unwrap().total, 0);
        inbox.store.append("other", b"").await.unwrap();
        for _ in 0..10 {
            inbox.append_as(writer, "").await;
        }
        let claims = inbox.store.fetch_batch(EVENT, 6).await.unwrap();
        inbox.store.clone().max_attempts(1).nack(&claims[0]).await.unwrap();
        inbox.store.ack_batch(&claims[1..3]).await.unwrap();

        for (event, pending) in [(Some(EVENT), 4), (None, 5)] {
            let it = inbox.store.stats(event).await.unwrap();
            let counts = [it.pending, it.inflight, it.acked, it.dead, it.total];
            assert_eq!(counts, [pending, 3, 2, 1, pending + 6]);
        }
    }
}

#[tokio::test]
async fn a_purge_takes_only_old_acked_messages() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        for _ in 0..3 {
            let id = inbox.append_as(writer, "").await;
            inbox.store.force_ack(id).await.unwrap();
        }
        let long_ago = || doc! { "timestamp": ago(HOUR * 2), "acked_at": ago(HOUR * 2) };
        inbox.messages.update_one(doc! {}, doc! { "$set": long_ago() }).await.unwrap();
        // The Go package leaves `acked_at` on a message that it nacks after an ack.
        let returned = inbox.insert(with(go_message(""), long_ago())).await;

        assert_eq!(inbox.store.purge(Duration::MAX).await.unwrap(), 0);
        assert_eq!(inbox.store.purge(HOUR).await.unwrap(), 1);
        assert_eq!(inbox.store.purge(Duration::ZERO).await.unwrap(), 2);
        assert_eq!(inbox.status(returned).await, "pending");
    }
}

#[tokio::test]
async fn dead_messages_are_listed_in_pages_and_revived() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let (store, mut ids) = (inbox.store.clone().max_attempts(1), Vec::new());
        for name in ["a", "b", "c"] {
            ids.push(inbox.append_as(writer, name).await);
            store.nack_after(&inbox.claim().await, HOUR).await.unwrap();
        }
        let mut dead = store.list_dead(EVENT, None, 2).await.unwrap();
        assert_eq!(dead.len(), 2);
        dead.extend(store.list_dead(EVENT, Some(dead[1].id), 2).await.unwrap());
        assert_eq!(dead.iter().map(|message| message.id).collect::<Vec<_>>(), ids);
        assert_eq!(dead[0].dead_reason.as_deref(), Some("its last claim was nacked"));

        store.revive(ids[1]).await.unwrap();
        let claim = inbox.claim().await;
        assert_eq!((text(&claim), claim.message().retry_count), ("b", 0));
        assert_eq!(store.revive(ids[1]).await.unwrap_err().kind(), ErrorKind::NotDead);
    }
}

#[tokio::test]
async fn the_operators_ack_needs_no_claim_and_fences_the_worker_out() {
    for writer in WRITERS {
        let inbox = Inbox::new().await;
        let id = inbox.append_as(writer, "a").await;
        let claim = inbox.claim().await;
        inbox.store.force_ack(id).await.unwrap();
        assert_eq!(inbox.store.ack(&claim).await.unwrap_err().kind(), ErrorKind::StaleClaim);
        assert_eq!(inbox.status(id).await, "acked");
    }
}

#[tokio::test]
async fn a_document_that_cannot_be_read_is_set_aside_and_holds_up_no_other() {
    for batch in [false, true] {
        let inbox = Inbox::new().await;
        let odd = [doc! { "data": 5 }, doc! { "format": 2 }, doc! { "_id": "text" }];
        inbox.messages.insert_many(odd.map(|odd| with(go_message(""), odd))).await.unwrap();
        let spoilt = doc! { "status": "inflight", "retry_count": "x", "data": Bson::Null };
        let good = inbox.insert(with(go_message(""), spoilt)).await;

        let claim = eventually("the readable message", async || match batch {
            true => inbox.store.fetch_batch(EVENT, 2).await.unwrap().pop(),
            false => inbox.store.fetch(EVENT).await.unwrap(),
        });
        assert_eq!(claim.await.id(), good);
        inbox.assert_none_due().await;
        assert_eq!(inbox.store.stats(None).await.unwrap().dead, 3);
        let dead = inbox.store.list_dead(EVENT, None, 10).await.unwrap();
        let reasons: Vec<_> = dead.into_iter().filter_map(|it| it.dead_reason).collect();
        assert_eq!(reasons, ["its data is not binary", "it was written in a newer format"]);
    }
}

#[tokio::test]
async fn an_extension_whose_reply_was_lost_can_be_repeated_unless_go_has_taken_over() {
    let inbox = Inbox::new().await;
    let id = inbox.append("a").await;
    let mut claim = inbox.claim().await;
    inbox.store.extend(&mut claim.clone()).await.unwrap();
    inbox.store.extend(&mut claim).await.unwrap();

    inbox.store.extend(&mut claim.clone()).await.unwrap();
    inbox.set(id, doc! { "inflight_at": ago(HOUR) }).await;
    assert_eq!(inbox.store.extend(&mut claim).await.unwrap_err().kind(), ErrorKind::StaleClaim);
}
