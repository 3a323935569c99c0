//! Verifies the broker's certificate, which may itself be in the CA file.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// Adds one case to the standard rules: a certificate that is byte for byte one of `trusted` needs
/// no issuer, and may be marked as a CA, as `openssl req -x509` marks it. Its dates and its name
/// are still checked, and the broker still has to prove that it has the key.
#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) standard: Arc<WebPkiServerVerifier>,
    pub(super) trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.trusted.contains(certificate) {
            return self.standard.verify_server_cert(certificate, chain, name, ocsp, now);
        }
        let certificate = ParsedCertificate::try_from(certificate)?;
        // webpki has no check of the dates alone. It checks them before the CA mark and the issuer,
        // so either of those two refusals shows that they passed. A test pins that order.
        let no_roots = RootCertStore::empty();
        match verify_server_cert_signed_by_trust_anchor(&certificate, &no_roots, &[], now, &[]) {
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {}
            Err(error) if is_caused_by(&error, &webpki::Error::CaUsedAsEndEntity) => {}
            result => result?,
        }
        verify_server_name(&certificate, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

pub(super) fn is_caused_by(error: &Error, cause: &webpki::Error) -> bool {
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return false };
    other.0.downcast_ref() == Some(cause)
}
