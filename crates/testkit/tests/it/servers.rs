//! What only this crate can get wrong. The delivery tests exercise clusters, alarms and Node.

use amqprs::BasicProperties;
use bson::{Document, doc};
use dispatcher_testkit::{Mongo, MongoOptions, Rabbit, RabbitOptions, unique};
use mongodb::Client;
use tokio::net::TcpStream;

#[tokio::test]
async fn a_guarded_mongodb_refuses_a_stranger_and_keeps_its_data_through_a_restart() {
    let mongo = Mongo::start(MongoOptions::new().auth().client_certificates()).await;
    let notes = mongo.database("notes").await.collection::<Document>("notes");
    notes.insert_one(doc! {}).await.unwrap();

    mongo.restart().await;

    assert_eq!(notes.count_documents(doc! {}).await.unwrap(), 1);
    let stranger = Client::with_uri_str(mongo.uri_as("root", "wrong")).await.unwrap();
    let refusal = stranger.list_database_names().await.unwrap_err().to_string();
    assert!(refusal.contains("Authentication failed"), "{refusal}");
}

#[tokio::test]
async fn a_consumer_follows_its_broker_through_a_restart() {
    let rabbit = Rabbit::start(RabbitOptions::new().tls()).await;
    let exchange = unique("exchange");
    let consumer = rabbit.consume(&rabbit.client().await.tap(&exchange, "fanout").await);
    rabbit.client().await.publish(&exchange, "", BasicProperties::default(), "before").await;
    consumer.wait_for(1).await;

    rabbit.stop().await;
    assert!(TcpStream::connect(rabbit.address()).await.is_err());
    rabbit.restart().await;

    rabbit.client().await.publish(&exchange, "", BasicProperties::default(), "after").await;
    assert_eq!(consumer.wait_for(2).await[1].text(), "after");
}

#[tokio::test]
#[should_panic(expected = "a shared server must not be disturbed")]
async fn a_shared_server_cannot_be_harmed() {
    Mongo::shared().await.kill().await;
}
