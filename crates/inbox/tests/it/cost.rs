//! What the server reads for the commands that the store really sends.

use bson::{Bson, DateTime, Document, doc};

use crate::fixture::{EVENT, HOUR, Inbox, go_message, with};

/// Each read or write in `command`, as `explain` takes it.
fn statements(mut command: Document) -> Vec<Document> {
    for key in ["$db", "lsid", "$clusterTime", "txnNumber", "writeConcern", "readConcern"] {
        command.remove(key);
    }
    for key in ["$readPreference", "maxTimeMS", "startTransaction", "autocommit"] {
        command.remove(key);
    }
    match command.remove("updates") {
        Some(Bson::Array(all)) => {
            all.into_iter().map(|one| with(command.clone(), doc! { "updates": [one] })).collect()
        }
        _ if command.contains_key("find") || command.contains_key("findAndModify") => vec![command],
        _ => Vec::new(),
    }
}

/// The index keys and the documents examined by each statement of a round of work, with `backlog`
/// messages in each state.
async fn cost_of_a_round(backlog: usize) -> Vec<[i32; 2]> {
    let inbox = Inbox::new().await;
    inbox.store.ensure_indexes().await.unwrap();
    let later = DateTime::now().saturating_add_duration(HOUR);
    for state in [
        doc! { "status": "acked" },
        doc! { "status": "dead" },
        doc! { "status": "inflight", "inflight_at": later },
        doc! { "due_at": later },
        doc! { "event_name": "other" },
        doc! {},
    ] {
        let messages = (0..backlog).map(|_| with(go_message(""), state.clone()));
        inbox.messages.insert_many(messages).await.unwrap();
    }
    inbox.store.wait(EVENT).await.unwrap();
    inbox.take_commands();

    let store = &inbox.store;
    store.append(EVENT, b"").await.unwrap();
    store.append_unique(EVENT, "key", b"").await.unwrap();
    store.wait(EVENT).await.unwrap();
    store.ack(&inbox.claim().await).await.unwrap();
    let mut claims = store.fetch_batch(EVENT, 5).await.unwrap();
    claims.push(inbox.claim().await);
    store.ack_batch(&claims[3..]).await.unwrap();
    store.complete_batch(&claims[..3], async |_| Ok(())).await.unwrap();

    let mut costs = Vec::new();
    for statement in inbox.take_commands().into_iter().flat_map(statements) {
        let explain = doc! { "explain": &statement, "verbosity": "executionStats" };
        let reply = inbox.database.run_command(explain).await.unwrap();
        let plan =
            reply.get_document("queryPlanner").unwrap().get("winningPlan").unwrap().to_string();
        assert!(!plan.contains("COLLSCAN") && !plan.contains("\"SORT\""), "{statement}: {plan}");
        let stats = reply.get_document("executionStats").unwrap();
        let cost =
            ["totalKeysExamined", "totalDocsExamined"].map(|key| stats.get_i32(key).unwrap());
        assert!(cost.iter().all(|&examined| examined <= 12), "{cost:?} for {statement}");
        costs.push(cost);
    }
    costs
}

#[tokio::test]
async fn a_round_of_work_reads_a_few_index_keys_however_many_messages_there_are() {
    let (few, many) = tokio::join!(cost_of_a_round(50), cost_of_a_round(2000));
    assert!(few.len() >= 12 && few.iter().any(|&[keys, _]| keys >= 5), "{few:?}");
    assert_eq!(few.iter().max(), many.iter().max());
}
