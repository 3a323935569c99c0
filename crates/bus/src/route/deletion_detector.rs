//! An exchange that shows whether another has been deleted.

use amqprs::channel::{ExchangeDeclareArguments, ExchangeDeleteArguments};
use dispatcher_amqp_link as amqp;
use uuid::Uuid;

use super::{AdminLink, Bind, Target};
use crate::Error;

/// An auto-delete exchange whose only binding leads to the watched exchange. The broker deletes it
/// along with that binding. It is internal, so nothing can be published through it.
pub(crate) struct DeletionDetector(String);

impl DeletionDetector {
    /// `None` if the user lacks the write permission on `watched` that the binding needs.
    pub(crate) async fn declare(
        admin: &mut AdminLink,
        queue: &str,
        watched: &str,
    ) -> Result<Option<Self>, Error> {
        let (hash, ..) = Uuid::new_v5(&Uuid::NAMESPACE_OID, watched.as_bytes()).as_fields();
        let name = format!("{queue}.watch.{hash:08x}");
        let mut arguments = ExchangeDeclareArguments::new(&name, "fanout");
        arguments.durable(true).auto_delete(true).internal(true);
        let target = Target::Exchange(watched.to_owned());
        let bind = Bind { source: name.clone(), target, binding: "".into() };

        let link = admin.get().await?;
        match link.declare_exchange(arguments).await {
            Err(error)
                if matches!(
                    error.kind(),
                    amqp::ErrorKind::Refused(403) | amqp::ErrorKind::Unpublishable
                ) =>
            {
                return Ok(None);
            }
            declared => declared?,
        }
        let Err(error) = bind.add(link).await else { return Ok(Some(Self(name))) };
        let refusal = link.liveness().failure().map(|failure| failure.kind());
        // With no binding it would stay, and pass for one that has been bound.
        let delete = ExchangeDeleteArguments::new(&name).if_unused(true).finish();
        let link = admin.get().await?;
        let _ =
            link.call("delete", async move |channel| channel.exchange_delete(delete).await).await;
        if refusal == Some(amqp::ErrorKind::Refused(403)) { Ok(None) } else { Err(error) }
    }

    pub(crate) async fn exists(&self, admin: &mut AdminLink) -> Result<bool, Error> {
        match admin.get().await?.find_exchange(&self.0).await {
            Err(error) if error.kind() == amqp::ErrorKind::Refused(404) => Ok(false),
            found => Ok(found.map(|()| true)?),
        }
    }
}
