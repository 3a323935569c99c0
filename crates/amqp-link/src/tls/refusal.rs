//! Says in words why a TLS handshake failed.

use crate::{Error, ErrorKind};

/// Signs in the text of rustls's error, what they mean, and the fix. The first match counts.
const REFUSALS: &[(&[&str], &str, &str)] = &[
    (
        &["not valid for any names"],
        "the broker's certificate has no subjectAltName, and its common name does not count",
        "issue it again with the broker's host name, as in `-addext subjectAltName=DNS:HOST` for `openssl req`",
    ),
    (
        &["not valid for name", "NotValidForName"],
        "the broker's certificate is for another host name",
        "connect by a host name that the broker's certificate lists, or give that name as server_name_indication in the URI",
    ),
    (
        &["certificate expired", "certificate: Expired"],
        "the broker's certificate, or one in its chain, has expired",
        "renew it, or correct this machine's clock",
    ),
    (
        &["not valid yet", "NotValidYet"],
        "the broker's certificate, or one in its chain, is not valid yet",
        "correct the clock of this machine, or of the one that issued it",
    ),
    (
        &["UnsupportedCertVersion"],
        "the broker's certificate is of X.509 version 1, which cannot list host names",
        "issue it again as version 3: put `subjectAltName=DNS:HOST` in a file, and pass that to `openssl x509 -req` as -extfile",
    ),
    (
        &["CaUsedAsEndEntity"],
        "the broker's certificate is self-signed or a CA's own, and is not in the CA file",
        "set the CA file to that very certificate, or give the broker one with basicConstraints=CA:FALSE that a trusted CA has signed",
    ),
    (
        &["UnknownIssuer", "BadSignature"],
        "the broker's certificate is not signed by a trusted CA",
        "set the CA file to the CA that signed the broker's certificate, with any intermediate CAs, or to the certificate itself if it is self-signed",
    ),
    (
        &["EndEntityUsedAsCa", "PathLenConstraintViolated", "NameConstraintViolation"],
        "the broker's certificate is signed by a certificate that may not sign it",
        "issue it from a CA that has basicConstraints=CA:TRUE, and whose constraints allow it",
    ),
    (
        &["extended key usage", "InvalidPurpose", "EmptyEkuExtension"],
        "the broker's certificate is not meant for a server",
        "issue it again with extendedKeyUsage=serverAuth",
    ),
    (
        &["UnsupportedSignatureAlgorithm"],
        "the broker's certificate has a key or a signature that is not supported, such as SHA-1",
        "issue it again with SHA-256, and an RSA key of at least 2048 bits or a P-256 key",
    ),
    (
        &["CriticalExtension"],
        "the broker's certificate has a critical extension that is not supported",
        "issue it again without marking that extension critical; `openssl x509 -text` lists them",
    ),
    (
        &["invalid peer certificate"],
        "the broker's certificate is malformed or unusable",
        "issue it again as X.509 version 3 with a subjectAltName; `openssl x509 -text` shows what it has",
    ),
    (
        &["alert: ProtocolVersion", "alert: InsufficientSecurity", "peer is incompatible"],
        "the broker offers no TLS version or cipher that is supported",
        "let the broker use TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM",
    ),
    (
        &["alert: UnrecognisedName"],
        "the broker does not serve this host name",
        "connect by the broker's own host name, or give that as server_name_indication in the URI",
    ),
    (
        &["alert: CertificateExpired"],
        "the broker says that the client certificate has expired",
        "renew the client certificate, or correct the broker's clock",
    ),
    (
        &["fatal alert"],
        "the broker refused the connection",
        "the broker may need a client certificate from a CA that it trusts; its log has the reason",
    ),
    (
        &["corrupt message", "handshake eof"],
        "the other side did not answer with TLS",
        "check that this is the broker's TLS port, usually 5671, or 5551 for streams",
    ),
    (
        &["invalid dnsname", "invalid dns name"],
        "the host name is not one that a certificate can list",
        "correct the host name or server_name_indication in the URI",
    ),
];

/// Recognises a failed handshake by its text, which is all that amqprs keeps of it.
pub(crate) fn failure(cause: &str) -> Option<Error> {
    let is_match = |signs: &[&str]| signs.iter().any(|sign| cause.contains(sign));
    let (_, meaning, fix) = REFUSALS.iter().find(|(signs, ..)| is_match(signs))?;
    // rustls's own text adds the names, the dates or the alert.
    let detail = cause.trim_start_matches("invalid peer certificate: ");
    let detail =
        detail.strip_prefix("Other(OtherError(").map_or(detail, |name| name.trim_end_matches(')'));
    let message = format!("the TLS handshake failed: {meaning} ({detail})");
    Some(Error::new(ErrorKind::Tls, message).with_fix(fix))
}
