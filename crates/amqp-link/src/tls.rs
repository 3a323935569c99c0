//! TLS settings. The helpers in amqprs panic on a bad file and skip the system's roots.

use std::path::PathBuf;

use amqprs::connection::OpenConnectionArguments;
use tokio::net::TcpStream;

use crate::{Error, ErrorKind, relay::Stream};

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

    /// Trusts the certificates in this file, and no others.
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

    #[cfg(not(feature = "tls"))]
    pub(crate) fn apply(&self, _: &str, _: &mut OpenConnectionArguments) -> Result<(), Error> {
        Err(not_built_in())
    }

    /// Reads the files, so it blocks.
    #[cfg(feature = "tls")]
    pub(crate) fn apply(&self, host: &str, to: &mut OpenConnectionArguments) -> Result<(), Error> {
        let connector = std::sync::Arc::new(config::build(self)?).into();
        let connector: tokio_rustls::TlsConnector = connector;
        to.tls_adaptor(amqprs::tls::TlsAdaptor::new(connector, host.to_owned()));
        Ok(())
    }

    #[cfg(not(feature = "tls"))]
    pub(crate) async fn connect(self, _: String, _: TcpStream) -> Result<Box<dyn Stream>, Error> {
        Err(not_built_in())
    }

    /// Makes the handshake on a socket that amqprs does not own.
    #[cfg(feature = "tls")]
    pub(crate) async fn connect(
        self,
        host: String,
        socket: TcpStream,
    ) -> Result<Box<dyn Stream>, Error> {
        let failed = |cause: &dyn std::fmt::Display| {
            let cause = cause.to_string();
            failure(&cause).unwrap_or_else(|| Error::new(ErrorKind::Unreachable, cause))
        };
        let config = tokio::task::spawn_blocking(move || config::build(&self)).await;
        let config = std::sync::Arc::new(config.map_err(|cause| failed(&cause))??);
        let host = host.try_into().map_err(|cause| failed(&cause))?;
        let stream = tokio_rustls::TlsConnector::from(config).connect(host, socket).await;
        Ok(Box::new(stream.map_err(|cause| failed(&cause))?))
    }
}

pub(crate) fn not_built_in() -> Error {
    Error::config("this build cannot use TLS to RabbitMQ")
        .with_fix("build with the Cargo feature `tls`")
}

/// Recognises a failed handshake by its text, which is all that amqprs keeps of it.
pub(crate) fn failure(cause: &str) -> Option<Error> {
    let fix = if cause.contains("not valid for name") || cause.contains("NotValidForName") {
        "connect by a host name that the broker's certificate lists"
    } else if cause.contains("UnknownIssuer") || cause.contains("BadSignature") {
        "set the CA file to the CA that signed the broker's certificate"
    } else if cause.contains("invalid peer certificate") {
        "check the broker's certificate, the CA file and this machine's clock"
    } else if cause.contains("fatal alert") {
        "the broker may need a client certificate from a CA that it trusts"
    } else if cause.contains("corrupt message") || cause.contains("handshake eof") {
        "check that this is the broker's TLS port, usually 5671"
    } else {
        return None;
    };
    Some(Error::new(ErrorKind::Tls, format!("the TLS handshake failed: {cause}")).with_fix(fix))
}

#[cfg(feature = "tls")]
mod config {
    use std::{fmt::Display, path::Path, sync::Arc};

    use rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    };

    use super::Tls;
    use crate::{Error, file};

    pub(super) fn build(tls: &Tls) -> Result<ClientConfig, Error> {
        // Named, because the process-wide default panics when a program links two providers.
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::config(format!("cannot set up TLS: {cause}")))?
            .with_root_certificates(roots(tls.ca_file.as_deref())?);
        let Some((cert_file, key_file)) = &tls.identity else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(file::read(key_file)?.as_bytes())
            .map_err(|_| unusable(key_file, "it holds no unencrypted PEM private key"))?;
        builder
            .with_client_auth_cert(certificates(cert_file)?, key)
            .map_err(|cause| unusable(key_file, cause))
    }

    fn roots(ca_file: Option<&Path>) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        if let Some(path) = ca_file {
            for certificate in certificates(path)? {
                roots.add(certificate).map_err(|cause| unusable(path, cause))?;
            }
        } else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        if roots.is_empty() {
            return Err(Error::config("this system has no trusted CA certificates")
                .with_fix("install them, or set a CA file"));
        }
        Ok(roots)
    }

    fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
        CertificateDer::pem_slice_iter(file::read(path)?.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|certificates| !certificates.is_empty())
            .ok_or_else(|| unusable(path, "it holds no PEM certificate"))
    }

    fn unusable(path: &Path, cause: impl Display) -> Error {
        Error::config(format!("cannot use {} for TLS: {cause}", path.display()))
    }
}
