//! TLS settings. The helpers in amqprs panic on a bad file and skip the system's roots.

#[cfg(feature = "tls")]
mod client;
mod refusal;
#[cfg(feature = "tls")]
mod verifier;

use std::{path::PathBuf, time::Duration};

use amqprs::connection::OpenConnectionArguments;
pub(crate) use refusal::failure;
use tokio::net::TcpStream;

use crate::{Error, file::Readers, relay::Stream};

/// The PEM files for `amqps://`. Each connection reads them anew, so they can be rotated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tls {
    ca_file: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// Trusts the operating system's roots and presents no certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificates in this file, and no others. It may hold the broker's own
    /// certificate, such as a self-signed one.
    #[must_use]
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// Presents this certificate chain to the broker. Both paths may name one file.
    #[must_use]
    pub fn client_certificate(
        mut self,
        cert_file: impl Into<PathBuf>,
        key_file: impl Into<PathBuf>,
    ) -> Self {
        self.identity = Some((cert_file.into(), key_file.into()));
        self
    }

    /// Takes from `other` what this one does not set.
    pub(crate) fn or(self, other: &Self) -> Self {
        Self {
            ca_file: self.ca_file.or_else(|| other.ca_file.clone()),
            identity: self.identity.or_else(|| other.identity.clone()),
        }
    }

    /// The options of a URI, which gave `other`, that this one sets differently.
    pub(crate) fn overridden_options(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        let (ours, theirs) = (self.clone().or(other), other.clone().or(self));
        let ca_file = (ours.ca_file != theirs.ca_file).then_some("cacertfile");
        ca_file
            .into_iter()
            .chain((ours.identity != theirs.identity).then_some("certfile and keyfile"))
    }

    #[cfg(not(feature = "tls"))]
    pub(crate) fn apply(&self, _: &str, _: &mut OpenConnectionArguments) -> Result<(), Error> {
        Err(not_built_in())
    }

    /// Reads the files, so it blocks.
    #[cfg(feature = "tls")]
    pub(crate) fn apply(&self, host: &str, to: &mut OpenConnectionArguments) -> Result<(), Error> {
        let config = client::build(self.ca_file.as_deref(), self.identity.as_ref())?;
        to.tls_adaptor(amqprs::tls::TlsAdaptor::new(config.into(), host.to_owned()));
        Ok(())
    }

    #[cfg(not(feature = "tls"))]
    pub(crate) async fn connect(
        self,
        _: String,
        _: TcpStream,
        _: &Readers,
        _: Duration,
    ) -> Result<Box<dyn Stream>, Error> {
        Err(not_built_in())
    }

    /// Makes the handshake on a socket that amqprs does not own.
    #[cfg(feature = "tls")]
    pub(crate) async fn connect(
        self,
        host: String,
        socket: TcpStream,
        readers: &Readers,
        limit: Duration,
    ) -> Result<Box<dyn Stream>, Error> {
        let failed = |cause: &dyn std::fmt::Display| {
            let cause = cause.to_string();
            failure(&cause).unwrap_or_else(|| Error::new(crate::ErrorKind::Unreachable, cause))
        };
        let build = move || client::build(self.ca_file.as_deref(), self.identity.as_ref());
        let config = readers.run(limit, build).await?;
        let host = host.try_into().map_err(|cause| failed(&cause))?;
        let stream = tokio_rustls::TlsConnector::from(config).connect(host, socket).await;
        Ok(Box::new(stream.map_err(|cause| failed(&cause))?))
    }
}

pub(crate) fn not_built_in() -> Error {
    Error::config("this build cannot use TLS to RabbitMQ")
        .with_fix("build with the Cargo feature `tls`")
}
