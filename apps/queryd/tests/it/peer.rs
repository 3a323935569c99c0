//! A client with no code of ours, which sees every reply as it was sent.

use amqprs::BasicProperties;
use dispatcher_testkit::{Amqp, QuerySite, Rabbit, unique};
use serde_json::{Value, json};

pub(crate) struct Peer {
    pub(crate) amqp: Amqp,
    pub(crate) queue: String,
    pub(crate) properties: BasicProperties,
    name: String,
    reply_key: Option<String>,
    site: QuerySite,
}

impl Peer {
    /// Listens for `name` on the shared broker.
    pub(crate) async fn new(site: &QuerySite, name: &str) -> Self {
        Self::at(&Rabbit::shared().await.uri(), site, name).await
    }

    /// Listens for a reply key of its own on the shared broker.
    pub(crate) async fn private(site: &QuerySite, name: &str) -> Self {
        let key = uuid::Uuid::new_v4().to_string();
        Self { name: name.into(), reply_key: Some(key.clone()), ..Self::new(site, &key).await }
    }

    pub(crate) async fn at(uri: &str, site: &QuerySite, name: &str) -> Self {
        let (amqp, queue) = (Amqp::connect(uri).await, unique("replies"));
        amqp.declare_queue(&queue).await;
        amqp.bind(&queue, &site.name("cq.client.callback.ex"), name).await;
        Self {
            amqp,
            queue,
            properties: Default::default(),
            name: name.into(),
            reply_key: None,
            site: site.clone(),
        }
    }

    /// A request for all of `orders`, unless `fields` says otherwise.
    pub(crate) fn request(&self, fields: Value) -> String {
        let database = self.site.database.name();
        let mut request = self.address();
        for fields in [json!({ "database": database, "collection": "orders", "query": {} }), fields]
        {
            request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        }
        request.to_string()
    }

    pub(crate) fn address(&self) -> Value {
        match &self.reply_key {
            Some(key) => json!({ "name": self.name, "reply_key": key }),
            None => json!({ "name": self.name }),
        }
    }

    pub(crate) async fn send(&self, verb: &str, body: impl Into<Vec<u8>>) {
        let exchange = self.site.name(&format!("cq.client.{verb}.ex"));
        self.amqp.publish(&exchange, "", self.properties.clone(), body).await;
    }

    /// Publishes a change of `collection`, as an external feed would.
    pub(crate) async fn announce(&self, collection: &str, mut change: Value) {
        let (database, exchange) = (self.site.database.name(), self.site.name("log.publisher.ex"));
        (change["database"], change["collection"]) = (database.into(), collection.into());
        let key = format!("{database}.{collection}");
        self.amqp.publish(&exchange, &key, Default::default(), change.to_string()).await;
    }

    /// Gives the next reply.
    pub(crate) async fn register(&self, fields: Value) -> Value {
        self.send("register", self.request(fields)).await;
        self.next().await
    }

    /// Gives the next reply.
    pub(crate) async fn remove(&self) -> Value {
        self.send("remove", self.address().to_string()).await;
        self.next().await
    }

    pub(crate) async fn next(&self) -> Value {
        self.amqp.next(&self.queue).await.json()
    }

    /// Passes over replies until one has these documents.
    pub(crate) async fn wait_for(&self, documents: Value) -> Value {
        loop {
            let reply = self.next().await;
            if reply["documents"] == documents {
                return reply;
            }
        }
    }

    /// Gives the replies up to and including the first of this kind.
    pub(crate) async fn until(&self, kind: &str) -> Vec<Value> {
        let mut replies = vec![self.next().await];
        while replies.last().unwrap()["kind"] != kind {
            replies.push(self.next().await);
        }
        replies
    }

    pub(crate) async fn assert_silent(&self) {
        assert_eq!(self.amqp.get(&self.queue).await.map(|reply| reply.json()), None);
    }
}
