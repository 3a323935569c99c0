//! Finds the route that a queue's name belongs to, by asking the broker which queues exist.

use dispatcher_amqp_link as amqp;

use crate::{Broker, Error, ErrorKind, Route, WorkerPattern};

/// AMQP gives a name one byte for its length.
const MAX_NAME_BYTES: usize = 255;

/// `name` is the queue that is consumed, or else its failure queue.
pub(super) async fn route_of(broker: &Broker, name: &str) -> Result<Route, Error> {
    let mut link = broker.state.binder.admin_link();
    let mut exists = async |queue: &str| -> Result<bool, Error> {
        if queue.len() > MAX_NAME_BYTES {
            return Ok(false);
        }
        match link.get().await?.find_queue(queue).await {
            Err(error) if error.kind() == amqp::ErrorKind::Refused(404) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    };
    let (failed, failures) = (format!("{name}.failed"), format!("{name}.failures"));
    // A consumed queue can end in `.failed` too, and its messages must not be taken for failed ones.
    let route = match (exists(&failed).await?, exists(&failures).await?) {
        (true, true) => Err(Error::config(format!("both {failed:?} and {failures:?} exist"))
            .with_fix("give the name of the failure queue that you mean")),
        (true, false) => Ok(worker(name)),
        (false, true) => Ok(Route::queue(name)),
        (false, false) => {
            let own = name.strip_suffix(".failed").map(worker);
            match own.or_else(|| name.strip_suffix(".failures").map(Route::queue)) {
                Some(route) if exists(name).await? => Ok(route),
                Some(_) => Err(missing(format!("the queue {name:?} does not exist"))),
                None => Err(missing(format!(
                    "{name:?} has no failure queue: neither {failed:?} nor {failures:?} exists"
                ))),
            }
        }
    };
    link.close().await;
    route
}

/// The broker does not tell a queue's type. A scan that is safe for a quorum queue suits both types.
fn worker(queue: &str) -> Route {
    Route::of(WorkerPattern::new().queue(queue).quorum())
}

fn missing(cause: String) -> Error {
    Error::new(ErrorKind::Refused, cause).with_fix(
        "give the name of a subscriber's queue, such as shop.billing.subscribe, and check the vhost",
    )
}
