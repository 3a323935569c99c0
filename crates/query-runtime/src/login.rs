//! The `user_id` that a client sends, which must be the name that the broker knows it by.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dispatcher_amqp_link::{Error, ErrorKind, short};

/// What the broker has said about a login. All clones of a client share it.
///
/// After a login with a certificate or a token, the user is not the one in the URI. AMQP has no way
/// to ask for that name, but the broker gives it when it refuses a wrong `user_id`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Login(Arc<Mutex<Option<Correction>>>);

#[derive(Debug)]
struct Correction {
    uri_user: String,
    /// `None` if the broker's answer had no room for the whole name.
    user_id: Option<String>,
}

impl Login {
    /// The `user_id` for a connection whose URI names `uri_user`.
    pub(crate) fn user_id(&self, uri_user: &str) -> Option<String> {
        match &*self.correction() {
            Some(correction) if correction.uri_user == uri_user => correction.user_id.clone(),
            // The broker does not check an empty `user_id`, so only a wrong one makes it tell the name.
            _ if uri_user.is_empty() => Some("unknown".into()),
            _ => short("user name", uri_user).ok().map(Into::into),
        }
    }

    /// Says whether `error` is the refusal of a `user_id`, and if so remembers the right one.
    pub(crate) fn correct(&self, uri_user: &str, error: &Error) -> bool {
        if error.kind() != ErrorKind::Refused(406) || !error.message().contains("user_id property")
        {
            return false;
        }
        let named = error.message().split_once("' but authenticated user was '");
        let user_id = named.and_then(|(_, name)| name.strip_suffix('\'')).map(Into::into);
        *self.correction() = Some(Correction { uri_user: uri_user.into(), user_id });
        true
    }

    fn correction(&self) -> MutexGuard<'_, Option<Correction>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
