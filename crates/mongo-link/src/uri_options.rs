//! Turns a URI's options, as people write them for other drivers, into those of this driver.
//!
//! Each option keeps its meaning, or is ignored with a warning, or is refused. No message holds a value.

use std::collections::BTreeMap;

use dispatcher_core::Fault;
use percent_encoding::percent_decode_str;

use crate::uri_rules::{CONCERN, PRIMARY, Rule, TUNING, find, similar};

const NO_TLS: &str = "since TLS is off";
const NO_LOGIN: &str = "since the login does not use them";
/// The options that matter only with TLS.
const TLS_OPTIONS: [&str; 5] = [
    "tlsCAFile",
    "tlsCertificateKeyFile",
    "tlsInsecure",
    "tlsAllowInvalidCertificates",
    "tlsAllowInvalidHostnames",
];
/// Stands for Node's 0, which this driver refuses as a pool size and takes literally as a time.
const NO_LIMIT: &str = "2147483647";

/// It has no `Debug`, since a value can be a secret.
#[derive(Default)]
pub(crate) struct Options {
    /// By the driver's names, with the values still percent-encoded.
    kept: BTreeMap<&'static str, String>,
    /// The names of the ignored options, by the reason.
    ignored: BTreeMap<&'static str, Vec<&'static str>>,
    remarks: Vec<String>,
}

impl Options {
    pub(crate) fn read(query: &str, is_srv: bool, has_user: bool) -> Result<Self, Fault> {
        let mut options = Self::default();
        // An unescaped `?` or `&` turns the rest of a secret into what looks like options.
        let mut may_be_secret = query.contains('@');
        for (index, pair) in query.split('&').filter(|pair| !pair.is_empty()).enumerate() {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let Some((name, rule)) = find(key) else {
                let key = Some(key).filter(|_| !may_be_secret && pair.contains('='));
                return Err(unknown(key, index + 1));
            };
            may_be_secret |= name == "authMechanismProperties";
            options.add(name, rule, value)?;
        }
        options.settle_tls(is_srv)?;
        options.settle_login(has_user, cfg!(feature = "aws-auth"))?;
        if options.is("loadBalanced", "true") {
            options.remarks.push(
                "with loadBalanced in the MongoDB URI, a feed's cursor is not pinned to a \
                 connection, so the load balancer must keep this process on one mongos"
                    .into(),
            );
        }
        Ok(options)
    }

    /// The options for the driver.
    pub(crate) fn query(&self) -> String {
        let pairs: Vec<_> =
            self.kept.iter().map(|(name, value)| format!("{name}={value}")).collect();
        pairs.join("&")
    }

    pub(crate) fn warnings(self) -> Vec<String> {
        let ignored = self.ignored.iter().map(|(&reason, names)| {
            let (comma, names) = (if reason == TUNING { "" } else { "," }, names.join(", "));
            format!("ignoring options of the MongoDB URI{comma} {reason}: {names}")
        });
        ignored.chain(self.remarks).collect()
    }

    fn add(&mut self, name: &'static str, rule: Rule, value: &str) -> Result<(), Fault> {
        let text = percent_decode_str(value).decode_utf8_lossy();
        let expected = |what: &str| {
            Err(refused(&format!("{name} has a wrong value"), &format!("set {name} to {what}")))
        };
        let (name, value) = match rule {
            Rule::Refused(fix) => return Err(refused(&format!("{name} is not supported"), fix)),
            Rule::Ignored(PRIMARY) if text.eq_ignore_ascii_case("primary") => return Ok(()),
            Rule::Ignored(CONCERN) if name == "w" && text == "majority" => (name, text.into()),
            Rule::Ignored(reason) => {
                self.ignore(name, reason);
                return Ok(());
            }
            _ if text.is_empty() => return expected("a value, or remove it"),
            Rule::Flag if text != "true" && text != "false" => return expected("true or false"),
            Rule::Flag => match name {
                "ssl" => ("tls", text.into()),
                "sslValidate" => ("tlsAllowInvalidCertificates", (text == "false").to_string()),
                _ => (name, text.into()),
            },
            Rule::Number { least } => match text.parse::<u32>() {
                Ok(0) if matches!(name, "maxPoolSize" | "serverSelectionTimeoutMS") => {
                    (name, NO_LIMIT.to_owned())
                }
                Ok(number) if number >= least => (name, number.to_string()),
                _ => return expected(&format!("a whole number of at least {least}")),
            },
            Rule::OneOf(choices) => match choices.iter().find(|it| is_choice(it, &text)) {
                Some(choice) => (name, (*choice).to_owned()),
                None => return expected(&format!("one of {}", choices.join(", "))),
            },
            Rule::Text => match name {
                "sslCA" => ("tlsCAFile", value.to_owned()),
                "sslPEMKeyFile" => ("tlsCertificateKeyFile", value.to_owned()),
                // Compass and mongosh write a space in this way, and Node's driver reads it so.
                "appName" => (name, value.replace('+', "%20")),
                _ => (name, value.to_owned()),
            },
        };
        match self.kept.insert(name, value.clone()) {
            Some(earlier) if earlier != value => Err(refused(
                &format!("it sets {name} twice, perhaps once by an older name"),
                "remove one of them",
            )),
            _ => Ok(()),
        }
    }

    /// This driver turns TLS on for any of its options, even one that is `false`. Node's never does.
    fn settle_tls(&mut self, is_srv: bool) -> Result<(), Fault> {
        let asks = |name: &&str| self.kept.get(name).is_some_and(|value| value != "false");
        let is_on = match (self.kept.get("tls"), TLS_OPTIONS.into_iter().find(asks)) {
            (Some(value), _) => value == "true",
            // Following Node's driver here would send in clear what the user expects encrypted.
            (None, Some(name)) if !is_srv => {
                self.remarks.push(format!(
                    "{name} in the MongoDB URI turns TLS on, which it does not for Node's driver; \
                     add tls=true or tls=false"
                ));
                true
            }
            (None, _) => is_srv,
        };
        self.kept.insert("tls", is_on.to_string());
        if !is_on {
            TLS_OPTIONS.into_iter().for_each(|name| self.discard(name, NO_TLS));
            return Ok(());
        }
        let [.., insecure, certificates, hostnames] = TLS_OPTIONS;
        if self.kept.contains_key(insecure)
            && let Some(other) =
                [certificates, hostnames].into_iter().find(|name| self.kept.contains_key(name))
        {
            return Err(refused(
                &format!("it has both {insecure} and {other}"),
                "remove one of them",
            ));
        }
        // Where certificates are not checked, host names are not either.
        if self.is(hostnames, "true") && !self.is(certificates, "true") {
            return Err(refused(
                "tlsAllowInvalidHostnames is not supported",
                "connect by a name that the server's certificate lists, and remove it",
            ));
        }
        if self.is(hostnames, "false") && self.is(certificates, "true") {
            self.ignore(hostnames, "since tlsAllowInvalidCertificates turns every check off");
        }
        self.kept.remove(hostnames);
        Ok(())
    }

    fn settle_login(&mut self, has_user: bool, has_aws: bool) -> Result<(), Fault> {
        let (option, properties) = ("authMechanism", "authMechanismProperties");
        if self.is(option, "DEFAULT") {
            self.kept.remove(option);
        }
        let mechanism = self.kept.get(option).cloned().unwrap_or_default();
        let unusable = |why: &str, fix| Err(refused(&format!("{option}={mechanism} {why}"), fix));
        let is_kubernetes = self.kept.get(properties).is_some_and(|value| {
            percent_decode_str(value).decode_utf8_lossy() == "ENVIRONMENT:k8s"
        });
        match mechanism.as_str() {
            "GSSAPI" | "MONGODB-CR" => {
                return unusable("is not supported", "log in with SCRAM-SHA-256 or MONGODB-X509");
            }
            "MONGODB-AWS" if !has_aws => {
                return unusable(
                    "needs the Cargo feature `aws-auth`, which this build lacks",
                    "build with --features aws-auth",
                );
            }
            "MONGODB-OIDC" if !is_kubernetes => {
                return unusable(
                    "is supported only with authMechanismProperties=ENVIRONMENT:k8s",
                    "use that, or log in with SCRAM-SHA-256 or MONGODB-X509",
                );
            }
            "MONGODB-X509" if !self.kept.contains_key("tlsCertificateKeyFile") => {
                return unusable(
                    "needs a client certificate",
                    "add tls=true, and tlsCertificateKeyFile with the certificate and its key",
                );
            }
            "" if !has_user => self.discard("authSource", NO_LOGIN),
            _ => {}
        }
        if !matches!(mechanism.as_str(), "MONGODB-AWS" | "MONGODB-OIDC") {
            self.discard(properties, NO_LOGIN);
        }
        // The driver would otherwise take the `admin` of an SRV name's TXT record.
        if mechanism.starts_with("MONGODB-") {
            self.kept.entry("authSource").or_insert_with(|| "$external".into());
        }
        Ok(())
    }

    fn is(&self, name: &str, value: &str) -> bool {
        self.kept.get(name).is_some_and(|kept| kept == value)
    }

    fn discard(&mut self, name: &'static str, reason: &'static str) {
        if self.kept.remove(name).is_some() {
            self.ignore(name, reason);
        }
    }

    fn ignore(&mut self, name: &'static str, reason: &'static str) {
        let names = self.ignored.entry(reason).or_default();
        if !names.contains(&name) {
            names.push(name);
        }
    }
}

pub(crate) fn refused(why: &str, fix: &str) -> Fault {
    Fault::fatal(format!("the MongoDB URI is not valid: {why}")).with_fix(fix)
}

/// Node's driver takes `x509` for `MONGODB-X509`.
fn is_choice(choice: &str, text: &str) -> bool {
    [choice, choice.trim_start_matches("MONGODB-")].iter().any(|it| it.eq_ignore_ascii_case(text))
}

/// `key` is `None` where it might be part of a secret.
fn unknown(key: Option<&str>, position: usize) -> Fault {
    let is_name = |key: &&str| {
        (1..=48).contains(&key.len())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.;".contains(c))
    };
    let Some(key) = key.filter(is_name) else {
        return refused(
            &format!("its option number {position} is unknown, and might be part of a password"),
            "remove it, or percent-encode any of : / ? # [ ] @ % & in the password",
        );
    };
    let fix = match similar(key) {
        Some(name) => format!("write {name}, if that is meant, or remove it"),
        None => "remove it".to_owned(),
    };
    refused(&format!("the option {key} is unknown"), &fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_without_the_aws_login_names_the_feature() {
        let mut options = Options::default();
        options.kept.insert("authMechanism", "MONGODB-AWS".into());
        let fault = options.settle_login(true, false).unwrap_err();
        assert_eq!(fault.fix(), Some("build with --features aws-auth"));
    }
}
