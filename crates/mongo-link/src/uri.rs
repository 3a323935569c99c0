//! Reading URIs as people write them for other drivers.

use std::path::Path;

use dispatcher_core::Fault;
use mongodb::options::{ConnectionString, Tls};

use crate::error::cause;

/// Options that the driver rejects and that change nothing about safety or delivery.
const HARMLESS: &[&str] = &[
    "autoReconnect",
    "autoSelectFamily",
    "autoSelectFamilyAttemptTimeout",
    "bufferMaxEntries",
    "checkKeys",
    "compressors",
    "family",
    "forceServerObjectId",
    "ignoreUndefined",
    "keepAlive",
    "keepAliveInitialDelay",
    "minHeartbeatFrequencyMS",
    "monitorCommands",
    "noDelay",
    "poolSize",
    "promoteBuffers",
    "promoteLongs",
    "promoteValues",
    "reconnectInterval",
    "reconnectTries",
    "serverSelectionTryOnce",
    "socketTimeoutMS",
    "timeoutMS",
    "useNewUrlParser",
    "useUnifiedTopology",
    "waitQueueMultiple",
    "waitQueueTimeoutMS",
    "zlibCompressionLevel",
];

/// Older names of options that the driver has.
const RENAMED: &[(&str, &str)] = &[
    ("j", "journal"),
    ("sslCA", "tlsCAFile"),
    ("sslPEMKeyFile", "tlsCertificateKeyFile"),
    ("wtimeout", "wTimeoutMS"),
];

/// A checked URI. It has no `Debug`, since it holds the password.
pub(crate) struct Uri {
    pub(crate) parsed: ConnectionString,
    dropped: Vec<&'static str>,
}

impl Uri {
    pub(crate) fn parse(text: &str) -> Result<Self, Fault> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let mut kept = Vec::new();
        let mut dropped = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let is = |name: &str| name.eq_ignore_ascii_case(key);
            if let Some(name) = HARMLESS.iter().find(|name| is(name)) {
                dropped.push(*name);
            } else if let Some((_, name)) = RENAMED.iter().find(|(old, _)| is(old)) {
                kept.push(format!("{name}={value}"));
            } else if is("maxPoolSize") && value == "0" {
                // To Node's driver it means no limit, and this one rejects it.
            } else if is("sslValidate") {
                kept.push(format!("tlsAllowInvalidCertificates={}", value == "false"));
            } else if is("tlsAllowInvalidHostnames") {
                if value != "false" {
                    return Err(invalid("tlsAllowInvalidHostnames is not supported").with_fix(
                        "connect by a name that the server's certificate lists, and remove it",
                    ));
                }
            } else if is("tlsCertificateKeyFilePassword") {
                return Err(invalid("tlsCertificateKeyFilePassword is not supported")
                    .with_fix("store the key unencrypted, readable only by this process's user"));
            } else {
                kept.push(pair.to_owned());
            }
        }
        let rebuilt = match kept.as_slice() {
            [] => base.to_owned(),
            _ => format!("{base}?{}", kept.join("&")),
        };
        let parsed = ConnectionString::parse(rebuilt).map_err(|error| {
            // With an unescaped `?` in the password, the driver takes parts of it for hosts and
            // options, and might quote them.
            if query.contains('@') && !base.contains('@') {
                invalid("the user name or password holds a character that must be escaped")
            } else {
                invalid(&cause(&error))
            }
        })?;
        // The driver would find this only when it connects.
        if parsed.max_pool_size.is_some_and(|max| Some(max) < parsed.min_pool_size) {
            return Err(invalid("minPoolSize is above maxPoolSize").with_fix("remove one of them"));
        }
        check_tls_files(&parsed)?;
        Ok(Self { parsed, dropped })
    }

    pub(crate) fn read(path: &Path) -> Result<Self, Fault> {
        let refused = |why: &dyn std::fmt::Display| {
            Fault::fatal(format!("cannot read the MongoDB URI from {}: {why}", path.display()))
                .with_fix("name a readable file that holds the URI and nothing else")
        };
        // Opening a pipe could block for ever.
        if !path.metadata().map_err(|error| refused(&error))?.is_file() {
            return Err(refused(&"it is not a regular file"));
        }
        let bytes =
            dispatcher_io::read_limited(path, 64 << 10).map_err(|error| match error.kind() {
                std::io::ErrorKind::FileTooLarge => refused(&"it is larger than 64 KiB"),
                _ => refused(&error),
            })?;
        let text = str::from_utf8(&bytes).map_err(|_| refused(&"it is not UTF-8 text"))?;
        if text.trim().is_empty() {
            return Err(refused(&"it is empty"));
        }
        Self::parse(text).map_err(|fault| refused(&fault).with_fix(fault.fix().unwrap_or(FORM)))
    }

    pub(crate) fn warn_of_dropped_options(&self) {
        if !self.dropped.is_empty() {
            let options = self.dropped.join(", ");
            tracing::warn!("ignoring options of the MongoDB URI that do not apply here: {options}");
        }
    }
}

const FORM: &str = "write mongodb://user:password@host:port/?option=value, and percent-encode \
                    any of : / ? # [ ] @ % in the user name and password";

fn invalid(why: &str) -> Fault {
    Fault::fatal(format!("the MongoDB URI is not valid: {why}")).with_fix(FORM)
}

/// The driver reports a missing file without its name.
fn check_tls_files(parsed: &ConnectionString) -> Result<(), Fault> {
    let Some(Tls::Enabled(tls)) = &parsed.tls else { return Ok(()) };
    let files =
        [("tlsCAFile", &tls.ca_file_path), ("tlsCertificateKeyFile", &tls.cert_key_file_path)];
    for (option, path) in files {
        let Some(path) = path else { continue };
        let opened = match path.metadata() {
            Ok(found) if !found.is_file() => Err(std::io::Error::other("not a regular file")),
            _ => std::fs::File::open(path),
        };
        if let Err(error) = opened {
            return Err(Fault::fatal(format!("cannot read {option} {}: {error}", path.display()))
                .with_fix(format!("point {option} in the MongoDB URI at a readable PEM file")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        format!("{:#}", Uri::parse(text).err().expect("a refusal"))
    }

    #[test]
    fn options_for_nodes_driver_are_dropped_or_renamed() {
        let text = "mongodb://h/db?SOCKETTIMEOUTMS=5&replicaSet=rs&useNewUrlParser=true&j=true&";
        let uri = Uri::parse(text).unwrap();
        assert_eq!(uri.dropped, ["socketTimeoutMS", "useNewUrlParser"]);
        assert_eq!(uri.parsed.replica_set.as_deref(), Some("rs"));
        assert_eq!(uri.parsed.write_concern.unwrap().journal, Some(true));
    }

    #[test]
    fn a_percent_encoded_password_is_decoded() {
        let uri = Uri::parse("\u{feff} mongodb://u:p%40ss%3A%2F%23%25%2B%20w@h/\r\n").unwrap();
        assert_eq!(uri.parsed.credential.unwrap().password.as_deref(), Some("p@ss:/#%+ w"));
    }

    #[test]
    fn no_refusal_quotes_the_password() {
        for uri in [
            "mongodb://u:hunter@2@h/",
            "mongodb://u:hunter/2@h/",
            "mongodb://u:hunter?2@h/",
            "mongodb://u:1?w=-hunter&tls=hunter@h/",
            "mongodb://u:hunter%zz@h/",
            "mongodb://u:hunter",
            "mongo://u:hunter@h/",
            "u:hunter@h",
            "mongodb://u:hunter@h/?nonsense=1",
            "mongodb://u:hunter@h/?minPoolSize=5&maxPoolSize=2",
            "mongodb://h/?tlsCertificateKeyFilePassword=hunter",
        ] {
            let text = refusal(uri);
            assert!(!text.contains("hunter") && text.contains("fix:"), "{uri}: {text}");
        }
    }

    #[test]
    fn a_missing_tls_file_is_named() {
        let text = refusal("mongodb://h/?tls=true&tlsCAFile=/missing/ca.pem");
        assert!(text.contains("tlsCAFile /missing/ca.pem"), "{text}");
    }
}
