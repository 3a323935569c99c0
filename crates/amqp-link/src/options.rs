//! The options in a URI's query. Each works as in RabbitMQ's own client, is refused, or is ignored
//! with a warning. No message repeats a value, which may be a password.

use std::{path::PathBuf, time::Duration};

use crate::{Error, Tls, protocol::Protocol};

/// amqprs sends a heartbeat every half interval, in whole seconds, and so would spin below this.
pub(crate) const LEAST_HEARTBEAT: u64 = 2;
/// In milliseconds. Less was probably meant as seconds, and a distant broker could never meet it.
const LEAST_CONNECTION_TIMEOUT: u64 = 1000;

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) connection_timeout: Option<Duration>,
    /// Whether the client certificate stands in for user and password.
    pub(crate) external: bool,
    pub(crate) tls: Tls,
    /// The name to ask the broker for and to verify, in place of the host's.
    pub(crate) server_name: Option<String>,
    /// A sentence for each option that is not followed.
    pub(crate) warnings: Vec<String>,
}

impl Options {
    pub(crate) fn parse(query: &str, protocol: Protocol, secure: bool) -> Result<Self, Error> {
        if !secure && let Some((name, _)) = pairs(&query.replace(';', "&")).find(asks_for_tls) {
            let [plain, tls] = [false, true].map(|secure| protocol.scheme(secure));
            return Err(refused(&name, &format!("asks for TLS, and {plain}:// is plaintext"))
                .with_fix(&format!("start the URI with {tls}://, or remove the option")));
        }
        let mut options = Self::default();
        let (mut cert_file, mut key_file, mut has_mechanism) = (None, None, false);
        for (name, value) in pairs(query) {
            let mut ignore = |reason: &str| {
                let warning = format!("ignoring {} of the RabbitMQ URI: {reason}", shown(&name));
                options.warnings.push(warning);
            };
            let number = |unit| {
                value.parse::<u64>().map_err(|_| {
                    refused(&name, &format!("is not a whole number of {unit}"))
                        .with_fix("correct the option, or remove it")
                })
            };
            match (&*fold(&name), &*fold(&value)) {
                ("heartbeat", _) => {
                    let seconds = number("seconds")?;
                    options.heartbeat = Some(Duration::from_secs(seconds));
                    if seconds == 0 {
                        ignore("heartbeats cannot be turned off, so the broker's interval is used");
                    } else if seconds < LEAST_HEARTBEAT {
                        ignore("the shortest interval, 2 s, is used");
                    }
                }
                ("connectiontimeout", "0" | "infinity") => ignore("connecting always has a limit"),
                ("connectiontimeout", _) => match number("milliseconds")? {
                    ..LEAST_CONNECTION_TIMEOUT => {
                        ignore("it is in milliseconds, and less than 1000 is too short to log in");
                    }
                    limit => options.connection_timeout = Some(Duration::from_millis(limit)),
                },
                // A connection has one channel, which every limit allows.
                ("channelmax", _) | ("locale", "enus") | ("verify", "verifypeer") => {}
                ("locale", _) => ignore("en_US is used"),
                ("framemax", _) => ignore("the broker's frame_max is used"),
                ("authmechanism", _) if has_mechanism => ignore("only the first one is tried"),
                ("authmechanism", mechanism @ ("plain" | "amqplain" | "external")) => {
                    (has_mechanism, options.external) = (true, mechanism == "external");
                    // The AMQPLAIN of amqprs panics on a long password.
                    if mechanism == "amqplain" {
                        ignore("the user and the password are sent by the mechanism PLAIN");
                    }
                }
                ("authmechanism", _) => {
                    return Err(refused(&name, "names a mechanism that is not supported").with_fix(
                        "remove it to log in by password, or set it to external for a client certificate",
                    ));
                }
                ("cacertfile" | "certfile" | "keyfile", _) if value.is_empty() => {
                    ignore("it is empty");
                }
                ("cacertfile", _) if secure => options.tls = Tls::new().ca_file(value),
                ("certfile", _) if secure => cert_file = Some(PathBuf::from(value)),
                ("keyfile", _) if secure => key_file = Some(PathBuf::from(value)),
                ("verify", _) | ("servernameindication", "disable" | "") if secure => {
                    ignore("the broker's certificate and its name are always verified");
                }
                ("servernameindication", _) if secure => options.server_name = Some(value),
                ("ssl" | "tls", _) => ignore("the scheme, amqp:// or amqps://, decides on TLS"),
                _ => ignore("it is not supported"),
            }
        }
        match (cert_file, key_file) {
            (Some(cert), key) => {
                options.tls = options.tls.client_certificate(&cert, key.as_ref().unwrap_or(&cert));
            }
            (None, Some(_)) => {
                options
                    .warnings
                    .push("ignoring keyfile of the RabbitMQ URI: it has no certfile".into());
            }
            (None, None) => {}
        }
        Ok(options)
    }
}

/// A `+` stays as it is, since it can be part of a path.
fn pairs(query: &str) -> impl Iterator<Item = (String, String)> {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    query.split('&').filter(|pair| !pair.is_empty()).map(move |pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (decode(name), decode(value))
    })
}

/// Clients write the same option as `frame_max` or `frameMax`.
fn fold(text: &str) -> String {
    text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Each client has its own names for these options, so any that speaks of TLS counts, unless its
/// value turns it off.
fn asks_for_tls((name, value): &(String, String)) -> bool {
    const FRAGMENTS: [&str; 12] = [
        "ssl",
        "tls",
        "amqps",
        "secure",
        "cert",
        "verify",
        "keyfile",
        "cafile",
        "capath",
        "store",
        "servername",
        "rejectunauthorized",
    ];
    const NAMES: [&str; 6] = ["ca", "key", "pfx", "sni", "passphrase", "ciphers"];
    const OFF: [&str; 8] = ["false", "0", "no", "off", "none", "disable", "disabled", "verifynone"];
    let (name, value) = (fold(name), fold(value));
    let is_named = NAMES.contains(&&*name) || FRAGMENTS.iter().any(|sign| name.contains(sign));
    is_named && !OFF.contains(&&*value)
        || ["ssl", "tls", "amqps"].contains(&&*value)
        || name == "authmechanism" && value == "external"
}

/// Text that does not look like an option's name may be part of a secret.
fn shown(name: &str) -> &str {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    if is_plain && (1..=40).contains(&name.len()) { name } else { "a malformed option" }
}

fn refused(name: &str, cause: &str) -> Error {
    Error::config(format!("the RabbitMQ URI is not valid: {} {cause}", shown(name)))
}
