//! A consumer in a process of its own: crashes, signals and memory.

use std::{process::Command, time::Duration};

use dispatcher_bus::{Broker, Consumer, Message, Route, Tapeworm, WorkerPattern, stop_signal};
use dispatcher_testkit::{Process, Proxy, Rabbit, Signal, eventually};
use futures_util::future::join_all;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use crate::app::App;

/// Each test starts its own program again, with this set to make it the consumer.
const SETTINGS: &str = "BUS_TEST_CONSUMER";
const CRASH: i32 = 70;

fn pattern(route: &str) -> WorkerPattern {
    match route {
        "quorum" => WorkerPattern::new().quorum(),
        "limited" => WorkerPattern::new().quorum().argument("x-delivery-limit", 5),
        _ => WorkerPattern::new(),
    }
}

/// Consumes until a signal, and then returns true, if this process is a consumer.
async fn ran_as_consumer() -> bool {
    let Ok(settings) = std::env::var(SETTINGS) else { return false };
    let [uri, domain, route, version]: [String; 4] = serde_json::from_str(&settings).unwrap();
    let (broker, stop) = (Broker::connect(&uri, &domain, "app").await.unwrap(), stop_signal());
    let consumer = Consumer::new(async move |_: IgnoredAny, message: Message| {
        let (id, mut release) = (message.id().unwrap(), signal(SignalKind::user_defined1())?);
        println!("\nbegan {id}");
        match id {
            // As at a stack overflow, no destructor runs. `abort` could leave a core file.
            "bad" if version == "broken" => std::process::exit(CRASH),
            "slow" => sleep(Duration::from_millis(1000)).await,
            "held" if !message.is_redelivered() => release.recv().await.unwrap(),
            _ => {}
        }
        println!("\nhandled {id}");
        Ok(())
    });
    let consumer = consumer.envelope(Tapeworm).route("subscribe").pattern(pattern(&route));
    let consumer = if route == "unordered" { consumer.unordered() } else { consumer };
    consumer.start(&broker).await.unwrap();
    println!("\nstarted");
    stop.unwrap().await;
    broker.shutdown().await;
    true
}

struct Service {
    app: App,
    proxy: Proxy,
    test: &'static str,
    route: &'static str,
}

impl Service {
    async fn new(test: &'static str, route: &'static str) -> Self {
        let service =
            Self { app: App::new().await, proxy: Rabbit::shared().await.proxy(), test, route };
        let declaring = service.spawn("fixed").await;
        declaring.wait_for_output("started").await;
        assert!(declaring.terminate().await.success());
        service
    }

    async fn spawn(&self, version: &str) -> Process {
        let uri = Rabbit::shared().await.uri_via(&self.proxy);
        let settings = json!([uri, self.app.domain, self.route, version]);
        Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args(["--exact", &format!("processes::{}", self.test), "--nocapture"])
                .env(SETTINGS, settings.to_string()),
        )
    }

    async fn send(&self, id: &str, stream: &str, padding: usize) {
        let properties = amqprs::BasicProperties::default().with_message_id(id).finish();
        let padding = "x".repeat(padding);
        let commit = format!(r#"{{"streamId": "{stream}", "events": [], "padding": "{padding}"}}"#);
        self.app.amqp.publish("", &self.app.queue, properties, commit).await;
    }

    /// Starts the broken version again after each crash, until a message has failed.
    async fn restart_until_failure(&self, handled: &mut Vec<String>) -> (usize, Process) {
        for crashes in 0..8 {
            let process = self.spawn("broken").await;
            let status = eventually("a crash or a failed message", async || {
                let (has_failed, status) =
                    (self.app.amqp.count(&self.app.failed).await > 0, process.status());
                (has_failed || status.is_some()).then_some(status)
            })
            .await;
            let Some(status) = status else { return (crashes, process) };
            assert_eq!(status.code(), Some(CRASH), "{}", process.output());
            handled.extend(handled_by(&process));
        }
        panic!("on the {} route, the message keeps ending the process", self.route);
    }
}

fn handled_by(process: &Process) -> Vec<String> {
    let output = process.stdout();
    output.lines().filter_map(|line| line.strip_prefix("handled ")).map(str::to_owned).collect()
}

#[tokio::test]
async fn a_message_that_ends_the_process_goes_to_the_failure_queue_alone() {
    if ran_as_consumer().await {
        return;
    }
    let check = async |route| {
        let test = "a_message_that_ends_the_process_goes_to_the_failure_queue_alone";
        let service = Service::new(test, route).await;
        let (app, later) = (&service.app, Vec::from_iter((0..10).map(|n| n.to_string())));
        let failed = Route::subscriber(&app.domain, "app").pattern(pattern(route));
        let failed = app.broker.failed(&failed);
        // It is running at each crash, until it runs alone. Identical messages share one count.
        for _ in 0..if route == "unordered" { 3 } else { 1 } {
            service.send("slow", "other", 0).await;
        }
        service.send("bad", "one", 0).await;
        for id in &later {
            service.send(id, "one", 0).await;
        }

        let mut handled = Vec::new();
        let (crashes, process) = service.restart_until_failure(&mut handled).await;
        assert!((4..=6).contains(&crashes), "{route}: {crashes}");
        service.send("last", "other", 0).await;
        let mut expected = vec!["last".to_owned(), "slow".to_owned()];
        expected.extend(later.iter().filter(|_| route == "unordered").cloned());
        expected.sort();
        eventually("the innocent messages", async || {
            let mut all = [handled.clone(), handled_by(&process)].concat();
            all.sort();
            all.dedup();
            if all == expected { Ok(()) } else { Err(all) }
        })
        .await;
        assert!(process.terminate().await.success());
        let listed = failed.list(20).await.unwrap();
        let [culprit] = &listed[..] else { panic!("{route}: {listed:?}") };
        assert_eq!((culprit.properties.message_id.as_deref(), culprit.attempts), (Some("bad"), 3));
        assert!(culprit.reason.starts_with("the process ended 3 times"), "{}", culprit.reason);

        if route == "classic" {
            // Now it runs from the held queue, whose messages are copied at each start.
            assert_eq!(failed.redrive().await.unwrap(), 1);
            let (crashes, process) = service.restart_until_failure(&mut handled).await;
            assert!((3..=6).contains(&crashes), "after a redrive: {crashes}");
            assert!(process.terminate().await.success());
            assert!(!handled.contains(&later[0]) && handled_by(&process).is_empty());
        }
        if route != "unordered" {
            app.wait_for_count(&app.failed, 1).await;
            assert_eq!(failed.redrive().await.unwrap(), 1);
            let process = service.spawn("fixed").await;
            process.wait_for_output("handled 9").await;
            // A crash between a message's copy to the held queue and its ack repeats it.
            let mut handled = handled_by(&process);
            handled.dedup();
            assert_eq!(handled, [vec!["bad".to_owned()], later].concat());
        }
    };
    join_all(["classic", "quorum", "limited", "unordered"].map(check)).await;
}

#[tokio::test]
async fn sigterm_lets_a_running_handler_finish() {
    if ran_as_consumer().await {
        return;
    }
    let service = Service::new("sigterm_lets_a_running_handler_finish", "classic").await;
    service.send("slow", "one", 0).await;
    let process = service.spawn("fixed").await;
    process.wait_for_output("began slow").await;

    assert!(process.terminate().await.success());
    assert_eq!(handled_by(&process), ["slow"]);
    assert_eq!(service.app.amqp.count(&service.app.queue).await, 0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_backlog_of_large_messages_stays_in_the_queue() {
    if ran_as_consumer().await {
        return;
    }
    let service = Service::new("a_backlog_of_large_messages_stays_in_the_queue", "classic").await;
    // The others pile up behind the first. Together they have 240 MB.
    let ids = Vec::from_iter(["held".to_owned()].into_iter().chain((1..80).map(|n| n.to_string())));
    for id in &ids {
        service.send(id, "one", 3_000_000).await;
    }
    let process = service.spawn("fixed").await;
    process.wait_for_output("began held").await;
    eventually("the whole backlog to be sent", async || {
        let sent = service.proxy.counts().forwarded;
        if sent > 240_000_000 { Ok(()) } else { Err(sent) }
    })
    .await;
    process.signal(Signal::SIGUSR1);
    process.wait_for_output("handled 79").await;

    assert_eq!(handled_by(&process), ids);
    let peak = process.peak_memory().unwrap() / 1_000_000;
    println!("the peak was {peak} MB");
    assert!(peak < 160, "{peak} MB");
}
