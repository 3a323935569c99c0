//! A worker whose jobs are retried with backoff, and whose hopeless jobs wait in the failure queue.
//!
//! `cargo run -p dispatcher-bus --example worker -- amqp://localhost`

use std::time::Duration;

use dispatcher_bus::{
    Broker, Consumer, Error, Failure, Message, Publisher, Retry, WorkerPattern, stop_signal,
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct SendMail {
    to: String,
}

/// Pretends that the mail server is busy for the first two attempts.
async fn send_mail(mail: SendMail, message: Message) -> Result<(), Failure> {
    if !mail.to.contains('@') {
        return Err(Failure::permanent("the field `to` is not an address"));
    }
    if message.attempt() < 3 {
        return Err(Failure::retryable("the mail server is busy"));
    }
    println!("sent to {} at attempt {}", mail.to, message.attempt());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let uri = std::env::args().nth(1).unwrap_or_else(|| "amqp://localhost".into());
    let broker = Broker::connect(&uri, "example", "mailer").await?;

    let stop = stop_signal()?;
    let worker = Consumer::new(send_mail)
        .route("mail")
        .retry(Retry::attempts(5).backoff(Duration::from_millis(200), Duration::from_secs(5)))
        .observe(|event| println!("{}: {}", event.kind.name(), event.error))
        .start(&broker)
        .await?;

    let jobs = Publisher::builder().route("mail").pattern(WorkerPattern::new());
    let jobs = jobs.start(&broker).await?;
    jobs.send(&SendMail { to: "sales@example.com".into() }).await?;
    jobs.send(&SendMail { to: "nobody".into() }).await?;

    println!("working until Ctrl-C or SIGTERM");
    stop.await;
    worker.stop().await;
    for failed in worker.failed().list(10).await? {
        println!("in the failure queue: {}", failed.reason);
    }
    broker.shutdown().await;
    Ok(())
}
