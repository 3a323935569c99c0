//! Makes rustls's config from the PEM files.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, InconsistentKeys, RootCertStore,
    client::WebPkiServerVerifier,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::verifier::{Verifier, is_caused_by};
use crate::{Error, file};

/// Reads the files, so it blocks.
pub(super) fn build(
    ca_file: Option<&Path>,
    identity: Option<&(PathBuf, PathBuf)>,
) -> Result<Arc<ClientConfig>, Error> {
    // Named, because the process-wide default panics when a program links two providers.
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(cannot_set_up)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier(ca_file, provider.clone())?));
    Ok(Arc::new(match identity {
        Some((cert_file, key_file)) => {
            let identity = SingleCertAndKey::from(certified_key(cert_file, key_file, &provider)?);
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    }))
}

fn verifier(ca_file: Option<&Path>, provider: Arc<CryptoProvider>) -> Result<Verifier, Error> {
    let (mut roots, mut trusted) = (RootCertStore::empty(), Vec::new());
    if let Some(path) = ca_file {
        trusted = certificates(path)?;
        for certificate in &trusted {
            roots.add(certificate.clone()).map_err(|_| malformed(path))?;
        }
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    if roots.is_empty() {
        return Err(Error::config("this system has no trusted CA certificates").with_fix(
            "install the system's CA certificates (the package ca-certificates), or set a CA file",
        ));
    }
    let standard = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider);
    Ok(Verifier { standard: standard.build().map_err(cannot_set_up)?, trusted })
}

fn certified_key(
    cert_file: &Path,
    key_file: &Path,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, Error> {
    // The parser's own error may quote the key.
    let key = PrivateKeyDer::from_pem_slice(file::read(key_file)?.as_bytes()).map_err(|_| {
        unusable(key_file, "it holds no unencrypted PEM private key")
            .with_fix("name the key's file; `openssl pkey -in KEY` decrypts a key and writes PEM")
    })?;
    let key = provider.key_provider.load_private_key(key).map_err(|_| {
        unusable(key_file, "its key is of a kind that is not supported")
            .with_fix("use an RSA key of at least 2048 bits, or a P-256, P-384 or Ed25519 key")
    })?;
    let certified = CertifiedKey::new(certificates(cert_file)?, key);
    match certified.keys_match() {
        Ok(()) | Err(rustls::Error::InconsistentKeys(InconsistentKeys::Unknown)) => Ok(certified),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err(unusable(key_file, format!("it is not the key of {}", cert_file.display()))
                .with_fix("name the key of the first certificate in that file"))
        }
        // It is for the broker to judge a client's certificate, and RabbitMQ takes version 1.
        Err(error) if is_caused_by(&error, &webpki::Error::UnsupportedCertVersion) => Ok(certified),
        Err(_) => Err(malformed(cert_file)),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_slice_iter(file::read(path)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| {
            unusable(path, "it holds no PEM certificate")
                .with_fix("name a file that has a line -----BEGIN CERTIFICATE-----")
        })
}

fn malformed(path: &Path) -> Error {
    unusable(path, "a certificate in it is malformed or of a kind that is not supported")
        .with_fix("issue it again as X.509 version 3; `openssl x509 -text` shows what it has")
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::config(format!("cannot use {} for TLS: {cause}", path.display()))
}

fn cannot_set_up(cause: impl Display) -> Error {
    Error::config(format!("cannot set up TLS: {cause}"))
}
