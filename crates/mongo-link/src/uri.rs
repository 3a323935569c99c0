//! Reading URIs as people write them for other drivers.

use std::path::Path;

use dispatcher_core::Fault;
use mongodb::options::{ConnectionString, HostInfo};

use crate::cause::cause;
use crate::tls;
use crate::uri_options::{Options, refused};

const ESCAPE: &str = "the user name or password holds a character that must be escaped";

/// A checked URI. It has no `Debug`, since it holds the password.
#[derive(Clone)]
pub(crate) struct Uri {
    pub(crate) parsed: ConnectionString,
    pub(crate) warnings: Vec<String>,
}

impl Uri {
    /// It blocks while it reads the TLS files.
    pub(crate) fn parse(text: &str) -> Result<Self, Fault> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let address = base.split_once("://").map_or(base, |(_, address)| address);
        let login = address.rsplit_once('@').map(|(login, _)| login);
        // With an unescaped `?` in the password, its parts would pass for a port and for options.
        let may_be_split = query.contains('@') && login.is_none();
        if may_be_split && !address.contains('/') {
            return Err(invalid(ESCAPE));
        }
        login.map_or(Ok(()), check_login)?;
        let options = Options::read(query, base.starts_with("mongodb+srv:"), login.is_some())?;
        let parsed = ConnectionString::parse(format!("{base}?{}", options.query()));
        let parsed =
            parsed.map_err(
                |error| if may_be_split { invalid(ESCAPE) } else { invalid(&cause(&error)) },
            )?;
        check_combinations(&parsed)?;
        tls::check_files(parsed.tls.as_ref())?;
        Ok(Self { parsed, warnings: options.warnings() })
    }

    /// It blocks.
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

    pub(crate) fn log_warnings(&self) {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

const FORM: &str = "write mongodb://user:password@host:port/?option=value, and percent-encode \
                    any of : / ? # [ ] @ % in the user name and password";

fn invalid(why: &str) -> Fault {
    Fault::fatal(format!("the MongoDB URI is not valid: {why}")).with_fix(FORM)
}

fn check_login(login: &str) -> Result<(), Fault> {
    if login.ends_with(":<password>") || login.ends_with(":<db_password>") {
        return Err(refused(
            "it has Atlas's placeholder in place of the password",
            "put the user's password there, without the angle brackets",
        ));
    }
    // The driver panics on a `%` that is closely followed by a character outside ASCII.
    let is_escape = |rest: &str| {
        rest.as_bytes().get(..2).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit))
    };
    if login.split('%').skip(1).all(is_escape) { Ok(()) } else { Err(invalid(ESCAPE)) }
}

/// The driver would find these only when it connects, where they would be retried for ever.
fn check_combinations(uri: &ConnectionString) -> Result<(), Fault> {
    let has_many = matches!(&uri.host_info, HostInfo::HostIdentifiers(hosts) if hosts.len() > 1);
    let (is_direct, is_balanced) =
        (uri.direct_connection == Some(true), uri.load_balanced == Some(true));
    let (why, fix) = if uri.max_pool_size.is_some_and(|max| Some(max) < uri.min_pool_size) {
        ("minPoolSize is above maxPoolSize", "remove one of them")
    } else if is_direct && has_many {
        ("directConnection=true allows only one host", "remove it, or the other hosts")
    } else if is_balanced && (has_many || is_direct || uri.replica_set.is_some()) {
        (
            "loadBalanced=true allows only one host, and neither replicaSet nor directConnection",
            "name only the load balancer, or remove loadBalanced",
        )
    } else if uri.app_name.as_ref().is_some_and(|name| name.len() > 128) {
        ("appName has more than the 128 bytes that MongoDB accepts", "shorten it")
    } else {
        return Ok(());
    };
    Err(refused(why, fix))
}

#[cfg(test)]
mod tests {
    use mongodb::options::Tls;

    use super::*;

    fn refusal(text: &str) -> String {
        format!("{:#}", Uri::parse(text).err().expect("a refusal"))
    }

    #[test]
    fn options_for_nodes_driver_are_dropped_or_renamed() {
        let text = "mongodb://h/db?SOCKETTIMEOUTMS=5&replicaSet=rs&useNewUrlParser=true&ssl=true&";
        let uri = Uri::parse(text).unwrap();
        assert!(uri.warnings[0].ends_with("apply here: socketTimeoutMS, useNewUrlParser"));
        assert_eq!(uri.parsed.replica_set.as_deref(), Some("rs"));
        assert!(matches!(uri.parsed.tls, Some(Tls::Enabled(_))));
    }

    #[test]
    fn a_zero_and_a_plus_sign_mean_what_they_mean_to_nodes_driver() {
        let text = "mongodb://h/?maxPoolSize=0&serverSelectionTimeoutMS=0&appName=mongosh+2%2B";
        let parsed = Uri::parse(text).unwrap().parsed;
        assert!(parsed.max_pool_size.unwrap() > 1 << 30);
        assert!(parsed.server_selection_timeout.unwrap().as_secs() > 86_400);
        assert_eq!(parsed.app_name.as_deref(), Some("mongosh 2+"));
    }

    #[test]
    fn tls_is_on_only_if_the_uri_asks_for_it() {
        for (text, is_on, is_verified) in [
            ("mongodb://h/?tlsInsecure=false", false, true),
            ("mongodb://h/?tlsAllowInvalidCertificates=false&sslValidate=true", false, true),
            ("mongodb://h/?tls=false&tlsInsecure=true&tlsCAFile=/missing", false, true),
            ("mongodb+srv://a.b.c/?ssl=false&tlsInsecure=false", false, true),
            ("mongodb+srv://a.b.c/?tlsInsecure=false", true, true),
            ("mongodb://h/?tls=true&ssl=true&tlsAllowInvalidHostnames=false", true, true),
            ("mongodb://h/?tlsInsecure=true", true, false),
            ("mongodb://h/?ssl=true&sslValidate=false&tlsAllowInvalidHostnames=true", true, false),
        ] {
            let found = match Uri::parse(text).unwrap().parsed.tls {
                Some(Tls::Enabled(tls)) => (true, tls.allow_invalid_certificates != Some(true)),
                _ => (false, true),
            };
            assert_eq!(found, (is_on, is_verified), "{text}");
        }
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
            "mongodb://u:hunter%€@h/",
            "mongodb://u:a@b?hunter=2@h/",
            "mongodb://u:1/?hunter=2@h/",
            "mongodb://u:1?appName=hunter@h/",
            "mongodb://h/?hunter2",
            "mongodb://h/?password=hunter2",
            "mongodb://h/?proxyPassword=a&hunter=2",
            "mongodb://h/?authMechanismProperties=AWS_SESSION_TOKEN:a&hunter=2",
            "mongodb://h/?tls=true&tlsCertificateKeyFile=-----BEGIN%20PRIVATE%20KEY-----hunter",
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
