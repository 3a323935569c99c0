//! The `user_id` that a client sends, which must be the name that the broker knows it by.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dispatcher_amqp_link::{ErrorKind, Link, short};
use tokio::time::timeout;

/// The reason why a channel was closed can come just after the end of its deliveries.
const CLOSE_REASON_WAIT: Duration = Duration::from_millis(200);

/// What the broker has said about a login. All clones of a client share it.
///
/// After a login with a certificate or a token, the user is not the one in the URI. AMQP has no way
/// to ask for that name, but the broker gives it when it refuses a wrong `user_id`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Login(Arc<Mutex<Option<Correction>>>);

#[derive(Debug)]
struct Correction {
    /// `None` after a login with a certificate.
    uri_user: Option<String>,
    /// `None` if the broker's answer had no room for the whole name.
    user_id: Option<String>,
}

impl Login {
    pub(crate) fn user_id(&self, link: &Link) -> Option<String> {
        match (&*self.correction(), link.user()) {
            (Some(known), user) if known.uri_user.as_deref() == user => known.user_id.clone(),
            // The broker does not check an empty `user_id`, so only a wrong one makes it tell the name.
            (_, None | Some("")) => Some("unknown".into()),
            (_, Some(user)) => short("user name", user).ok().map(Into::into),
        }
    }

    /// Says whether the broker has closed `link` over a `user_id`, and if so remembers the right one.
    pub(crate) async fn correct(&self, link: &Link) -> bool {
        let ended = timeout(CLOSE_REASON_WAIT, link.liveness().ended()).await.ok();
        let refusal = ended.filter(|error| error.kind() == ErrorKind::Refused(406));
        let Some(error) = refusal.filter(|it| it.message().contains("user_id property")) else {
            return false;
        };
        let named = error.message().split_once("' but authenticated user was '");
        let user_id = named.and_then(|(_, name)| name.strip_suffix('\'')).map(Into::into);
        *self.correction() = Some(Correction { uri_user: link.user().map(Into::into), user_id });
        true
    }

    fn correction(&self) -> MutexGuard<'_, Option<Correction>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
