use std::path::Path;
use std::process::Command;

use dispatcher_testkit::{Mongo, MongoOptions, Process, Scratch, eventually};
use tokio::net::TcpStream;

const NAME: &str = "process::a_killed_test_leaves_no_server_and_no_data";
const VICTIM: &str = "DISPATCHER_TEST_VICTIM";

/// Runs itself as a child, which freezes a server and is then killed.
#[tokio::test]
async fn a_killed_test_leaves_no_server_and_no_data() {
    if std::env::var_os(VICTIM).is_some() {
        let mongo = Mongo::start(MongoOptions::new().standalone()).await;
        mongo.freeze().await;
        println!("frozen at {} and waiting", mongo.address());
        return std::future::pending().await;
    }

    let temporary = Scratch::new("victim");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", NAME, "--nocapture"]).env(VICTIM, "1").env("TMPDIR", temporary.path());
    let victim = Process::spawn(&mut command);
    victim.wait_for_output("and waiting").await;
    let output = victim.stdout();
    let address = output.split_whitespace().find(|word| word.starts_with("127.0.0.1:")).unwrap();
    let is_empty = |folder: &Path| folder.read_dir().unwrap().next().is_none();
    assert!(TcpStream::connect(address).await.is_ok() && !is_empty(temporary.path()));

    victim.kill().await;

    eventually("the server to die", async || TcpStream::connect(address).await.is_err()).await;
    eventually("its data to go", async || is_empty(temporary.path())).await;
}
