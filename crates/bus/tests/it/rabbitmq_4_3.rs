//! The rules of RabbitMQ 4.3, on any version.

use std::{process::Command, time::Duration};

use dispatcher_bus::{Broker, ErrorKind, ListenerPattern, Subscriber, Subscription, WorkerPattern};
use dispatcher_testkit::{Process, Rabbit, RabbitOptions};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp::OwnedReadHalf},
    sync::Mutex,
    time::sleep,
};

use crate::app::{App, Gate, Log};

#[tokio::test]
async fn without_transient_queues_a_route_names_the_fix_and_the_examples_run_and_stop() {
    let denied = "deprecated_features.permit.transient_nonexcl_queues = false";
    let rabbit = Rabbit::start(RabbitOptions::new().config(denied)).await;
    let (app, seen) = (App::at(&rabbit, &rabbit.uri(), |it| it).await, Log::new());
    let transient = WorkerPattern::new().durable(false);
    let error = seen.subscriber().pattern(transient.clone()).start(&app.broker).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config, "{error:?}");
    assert!(error.to_string().contains(&app.queue), "{error}");
    assert!(error.fix().unwrap().contains("durable(false)"));

    app.start(seen.subscriber().pattern(transient.exclusive(true))).await;
    let temporary = WorkerPattern::new().auto_delete(true);
    app.start(seen.subscriber().route("temporary").pattern(temporary)).await;
    app.start(seen.subscriber().route("news").pattern(ListenerPattern::new())).await;
    app.publish([1]).await;
    seen.wait_for(3).await;

    let examples = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    for (name, arguments) in [("worker", vec![]), ("commits", vec![app.name("publish")])] {
        let program = examples.join(name);
        assert!(program.exists(), "run `cargo xtask test`, or first `cargo build --examples`");
        let example = Process::spawn(Command::new(program).arg(rabbit.uri()).args(arguments));
        example.wait_for_output("until Ctrl-C").await;
        assert!(example.terminate().await.success(), "{name} stops cleanly at SIGTERM");
    }
}

async fn read_frame(from: &mut OwnedReadHalf) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 7];
    from.read_exact(&mut frame).await?;
    frame.resize(8 + u32::from_be_bytes(frame[3..].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut frame[7..]).await?;
    Ok(frame)
}

/// A method of the class `basic`, on the channel of the frame `like`.
fn basic_method(like: &[u8], method: u8, arguments: &[&[u8]]) -> Vec<u8> {
    let payload = [&[0, 60, 0, method], &arguments.concat()[..]].concat();
    [&like[..3], &(payload.len() as u32).to_be_bytes(), &payload, &[0xce]].concat()
}

/// Relays a connection. Once `timeout` opens, it does what the consumer timeout of RabbitMQ 4.3
/// does: it returns only the first delivery to the queue, and cancels the consumer. The client
/// learns of that once `notice` is open too.
async fn relay(client: TcpStream, broker: String, timeout: Gate, notice: Gate) -> io::Result<()> {
    let (mut from_client, to_client) = client.into_split();
    let (mut from_broker, to_broker) = TcpStream::connect(broker).await?.into_split();
    let (to_client, to_broker) = (Mutex::new(to_client), Mutex::new(to_broker));
    let first_delivery = tokio::sync::SetOnce::new();
    let requests = async {
        let mut frame = vec![0; 8];
        from_client.read_exact(&mut frame).await?;
        loop {
            to_broker.lock().await.write_all(&frame).await?;
            frame = read_frame(&mut from_client).await?;
        }
    };
    let replies = async {
        loop {
            let frame = read_frame(&mut from_broker).await?;
            if frame[0] == 1 && frame[7..11] == [0, 60, 0, 60] && !timeout.is_open() {
                let _ = first_delivery.set(frame.clone());
            }
            to_client.lock().await.write_all(&frame).await?;
        }
    };
    let time_out = async {
        let deliver: &Vec<u8> = first_delivery.wait().await;
        timeout.pass().await;
        let (consumer, rest) = deliver[11..].split_at(1 + usize::from(deliver[11]));
        let cancel = basic_method(deliver, 30, &[consumer, &[1]]);
        let requeue = basic_method(deliver, 120, &[&rest[..8], &[2]]);
        to_broker.lock().await.write_all(&[&cancel[..], &requeue].concat()).await?;
        notice.pass().await;
        to_client.lock().await.write_all(&cancel).await?;
        std::future::pending().await
    };
    tokio::select! {
        ended = requests => ended,
        ended = replies => ended,
        ended = time_out => ended,
    }
}

type Steps = Log<(&'static str, u32)>;

/// Starts two copies of an ordered subscriber. The active one is behind a [`relay`], has the
/// messages 1 to 3, and hangs in the first.
async fn hang_behind_relay(
    rabbit: &Rabbit,
    app: &App,
    timeout: &Gate,
    notice: &Gate,
) -> (Steps, Vec<Subscription>) {
    let (listener, address) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), rabbit.address());
    let relayed = rabbit.uri().replace(&address, &listener.local_addr().unwrap().to_string());
    let (timeout, notice) = (timeout.clone(), notice.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, address.clone(), timeout.clone(), notice.clone()));
        }
    });

    /// Logs the end of a handler, also of one that is cancelled.
    struct Running(Steps, u32);
    impl Drop for Running {
        fn drop(&mut self) {
            self.0.push(("end", self.1));
        }
    }
    let (steps, mut copies) = (Log::new(), Vec::new());
    for uri in [relayed, rabbit.uri()] {
        let log = steps.clone();
        let subscriber = Subscriber::new().on("n", async move |n: u32, _| {
            log.push(("start", n));
            let _running = Running(log.clone(), n);
            if log.all().len() == 1 { std::future::pending().await } else { Ok(()) }
        });
        let pattern = WorkerPattern::new().quorum().single_active_consumer();
        let subscriber = subscriber.order_by(|_| Some("one".into())).pattern(pattern);
        let broker = Broker::connect(&uri, &app.domain, "app").await.unwrap();
        copies.push(subscriber.bind(app.route(), "#").start(&broker).await.unwrap());
    }
    app.publish(1..=3).await;
    steps.wait_for(1).await;
    app.wait_for_count(&app.queue, 0).await;
    (steps, copies)
}

async fn assert_repeated_in_order(steps: &Steps) {
    let in_order = [1, 1, 2, 3, 4].map(|n| [("start", n), ("end", n)]).concat();
    assert_eq!(steps.wait_for(10).await, in_order);
}

#[tokio::test]
async fn a_consumer_timeout_that_takes_back_one_message_keeps_the_order() {
    let (rabbit, app, timeout) = (Rabbit::shared().await, App::new().await, Gate::default());
    let (steps, _copies) = hang_behind_relay(rabbit, &app, &timeout, &timeout).await;

    timeout.open();
    app.publish([4]).await;
    assert_repeated_in_order(&steps).await;
}

#[tokio::test]
async fn a_consumer_timeout_keeps_the_order_on_a_queue_that_is_slow_to_answer() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let app = App::at(&rabbit, &rabbit.uri(), |it| it).await;
    let (timeout, notice) = (Gate::default(), Gate::default());
    let (steps, _copies) = hang_behind_relay(&rabbit, &app, &timeout, &notice).await;
    timeout.open();
    app.wait_for_count(&app.queue, 1).await;
    app.publish([4]).await;

    // The queue has 1 and 4 ready, and has yet to take 2 and 3 back when the other copy asks.
    rabbit.suspend_queue(&app.queue, true).await;
    notice.open();
    sleep(Duration::from_secs(3)).await;
    rabbit.suspend_queue(&app.queue, false).await;
    assert_repeated_in_order(&steps).await;
}
