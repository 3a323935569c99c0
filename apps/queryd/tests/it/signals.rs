use dispatcher_testkit::{Process, Signal, Terminal};

use crate::commands::queryd;
use crate::{QUERYD, site};

#[tokio::test]
async fn the_daemon_outlives_sighup_and_watch_ends_cleanly_with_its_terminal() {
    let site = site().await;
    let (daemon, namespace) = (site.start().await, format!("{}.orders", site.database.name()));
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_output("ignoring SIGHUP").await;

    let terminal = Terminal::open();
    let mut command = terminal.command(QUERYD, 2);
    let watch =
        Process::spawn(command.args(["watch", &namespace, "--config"]).arg(daemon.config_file()));
    watch.wait_for_output("[]\n").await;
    terminal.hang_up(&watch);
    assert!(watch.wait().await.success());

    daemon.signal(Signal::SIGQUIT);
    assert!(daemon.wait().await.success());
    queryd(&daemon, &["list"]).wait_for_output("no queries are registered").await;
}
