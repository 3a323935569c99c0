//! Checks the TLS files, and puts the TLS library's refusals into words.

use std::path::Path;

use dispatcher_core::Fault;
use mongodb::options::Tls;

/// A system's bundle of authorities has about 200 KiB.
const MAX_FILE_SIZE: u64 = 4 << 20;

/// Something that is wrong with a certificate or a handshake.
pub(crate) struct Problem {
    /// Any of these in the library's text shows it.
    signs: &'static [&'static str],
    pub(crate) cause: &'static str,
    pub(crate) fix: &'static str,
}

pub(crate) const NO_HANDSHAKE: Problem = Problem {
    signs: &["tls handshake eof"],
    cause: "the server closed the connection during the TLS handshake",
    fix: "if the server has no TLS, set tls=false in the MongoDB URI; otherwise see the server's \
          log, and on Atlas the IP access list",
};

const HANDSHAKE_PROBLEMS: &[Problem] = &[
    Problem {
        signs: &["CaUsedAsEndEntity"],
        cause: "the server's certificate is marked as a certificate authority's",
        fix: "give the server a certificate with CA:FALSE; for a self-signed one, add -addext \
              basicConstraints=critical,CA:FALSE to openssl req -x509, and name it as tlsCAFile",
    },
    Problem {
        signs: &["UnsupportedCertVersion"],
        cause: "the server's certificate is of X.509 version 1",
        fix: "issue it again as version 3, with its host names: give openssl x509 -req an -extfile \
              that holds subjectAltName=DNS:<host>",
    },
    Problem {
        signs: &["UnknownIssuer", "BadSignature"],
        cause: "the server's certificate is not signed by a trusted authority",
        fix: "check that tlsCAFile names the server's CA, and that the server sends any intermediate \
              certificates; the system's trust store is not read",
    },
    Problem {
        signs: &["not valid for name", "NotValidForName"],
        cause: "the server's certificate does not list this host in its subjectAltName",
        fix: "use a listed name, in the MongoDB URI and in rs.conf(), or issue the certificate again \
              with subjectAltName=DNS:<host> or IP:<address>; its common name does not count",
    },
    Problem {
        signs: &["certificate expired", "certificate: Expired"],
        cause: "the server's certificate has expired",
        fix: "renew it, or correct this machine's clock",
    },
    Problem {
        signs: &["not valid yet", "NotValidYet"],
        cause: "the server's certificate is not valid yet",
        fix: "correct this machine's clock, or that of the machine that issued it",
    },
    Problem {
        signs: &["extended key usage", "InvalidPurpose"],
        cause: "the server's certificate is not meant for a server",
        fix: "issue it again with extendedKeyUsage=serverAuth,clientAuth",
    },
    Problem {
        signs: &["UnsupportedSignatureAlgorithm"],
        cause: "the server's certificate is signed with an algorithm that is not accepted",
        fix: "issue it again with SHA-256, and an RSA key of at least 2048 bits or a P-256 key",
    },
    Problem {
        signs: &["alert: CertificateRequired"],
        cause: "the server requires a client certificate",
        fix: "set tlsCertificateKeyFile in the MongoDB URI to a file with a certificate and its key",
    },
    Problem {
        signs: &[
            "alert: UnknownCA",
            "alert: UnsupportedCert",
            "alert: BadCert",
            "alert: Certificate",
        ],
        cause: "the server does not accept the client certificate",
        fix: "set tlsCertificateKeyFile to a certificate that has not expired, allows clientAuth, \
              and is signed by an authority in the server's tlsCAFile",
    },
];

const CLIENT_FILE_PROBLEMS: &[Problem] = &[
    Problem {
        signs: &["UnsupportedCertVersion"],
        cause: "the certificate in tlsCertificateKeyFile is of X.509 version 1",
        fix: "issue it again as version 3: give openssl x509 -req an -extfile that holds \
              extendedKeyUsage=clientAuth",
    },
    Problem {
        signs: &["KeyMismatch"],
        cause: "the key in tlsCertificateKeyFile does not belong to the file's first certificate",
        fix: "put the client's own certificate first in the file, and add the key that it was \
              issued for",
    },
];

/// Replaces the library's text about a handshake with the cause in words. Any other text stays.
pub(crate) fn in_words(text: String) -> String {
    let mut problems = HANDSHAKE_PROBLEMS.iter().chain([&NO_HANDSHAKE]);
    problems.find(|problem| problem.shows_in(&text)).map_or(text, |problem| problem.cause.into())
}

/// The fix for a certificate's problem that [`in_words`] has put into `cause`.
pub(crate) fn fix_for(cause: &str) -> Option<&'static str> {
    HANDSHAKE_PROBLEMS.iter().find(|problem| cause.contains(problem.cause)).map(|it| it.fix)
}

/// Why the library would not load the client's certificate and key.
pub(crate) fn explain_client_files(text: &str) -> Option<&'static Problem> {
    CLIENT_FILE_PROBLEMS.iter().find(|problem| problem.shows_in(text))
}

/// The driver would wait for ever on a pipe, report a missing file without its name, and trust nobody
/// if the authority's file has no certificate. This blocks.
pub(crate) fn check_files(tls: Option<&Tls>) -> Result<(), Fault> {
    let Some(Tls::Enabled(tls)) = tls else { return Ok(()) };
    if let Some(path) = &tls.ca_file_path {
        read_certificates("tlsCAFile", path)?;
    }
    let Some(path) = &tls.cert_key_file_path else { return Ok(()) };
    let option = "tlsCertificateKeyFile";
    let text = read_certificates(option, path)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        Err(unusable(option, path, "its key is encrypted").with_fix(
            "decrypt the key with openssl pkey, and let only this process's user read the file",
        ))
    } else if !text.contains("PRIVATE KEY-----") {
        Err(unusable(option, path, "it holds no private key")
            .with_fix("join the certificate and its key in one file: cat client.crt client.key"))
    } else {
        Ok(())
    }
}

impl Problem {
    fn shows_in(&self, text: &str) -> bool {
        self.signs.iter().any(|sign| text.contains(sign))
    }
}

fn read_certificates(option: &str, path: &Path) -> Result<String, Fault> {
    let bytes = match path.metadata() {
        Ok(found) if !found.is_file() => Err(std::io::Error::other("not a regular file")),
        _ => dispatcher_io::read_limited(path, MAX_FILE_SIZE),
    };
    let bytes = bytes.map_err(|error| {
        let has_plus = path.to_string_lossy().contains('+');
        let hint = if has_plus { ", and write a space in its path as %20, not as +" } else { "" };
        unusable(option, path, &error.to_string())
            .with_fix(format!("point {option} in the MongoDB URI at a readable PEM file{hint}"))
    })?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if !text.contains("-----BEGIN CERTIFICATE-----") {
        return Err(unusable(option, path, "it holds no certificate in PEM form").with_fix(
            "put the certificate in the file; convert DER with openssl x509 -inform der, and \
             PKCS #12 with openssl pkcs12 -nodes",
        ));
    }
    Ok(text)
}

fn unusable(option: &str, path: &Path, why: &str) -> Fault {
    let path = path.to_string_lossy();
    // In place of a path there may be the key itself, or the end of a password.
    let is_path = !path.contains("-----") && !path.contains(|c: char| c == '@' || c.is_control());
    let path = if is_path { &path } else { "(not shown)" };
    Fault::fatal(format!("cannot read {option} {path}: {why}"))
}
