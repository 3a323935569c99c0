//! The real npm package magicbus, as a peer of the bus.

use crate::{Process, node};

/// A URL string would lose its port, and RabbitMQ 4.1 refuses amqplib's default frame size.
const PRELUDE: &str = "
const magicbus = require('magicbus')
const [uri, domain, app] = process.argv.slice(1)
const url = new URL(uri)
const broker = magicbus.createBroker(domain, app, {
  server: url.hostname,
  port: Number(url.port || 5672),
  user: url.username,
  pass: decodeURIComponent(url.password),
  vhost: url.pathname.slice(1),
  heartbeat: '30&frameMax=131072'
})
const print = (value) => console.log(JSON.stringify(value))
";

/// Starts a magicbus 4.0.0 application. `script` is the body of an async function that can use
/// `magicbus`, its `broker` and `print`, which writes a line of JSON. It returns once the script has.
pub async fn magicbus(uri: &str, domain: &str, app: &str, script: &str) -> Process {
    let program =
        format!("{PRELUDE};(async () => {{ {script} }})().then(() => console.error('ran'))");
    let process = node(&["magicbus@4.0.0"]).await.spawn(&program, &[uri, domain, app]).await;
    process.wait_for_output("ran\n").await;
    process
}
