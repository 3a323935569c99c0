//! One broker's URI, decoded. The parser in amqprs decodes nothing and can panic.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::{Host, Url};

use crate::{Error, options::Options, protocol::Protocol};

const RESERVED: &AsciiSet = &CONTROLS.add(b'/').add(b'@').add(b':').add(b'%').add(b' ');

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub(crate) protocol: Protocol,
    pub(crate) secure: bool,
    /// A name or an address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) password: String,
    pub(crate) vhost: String,
    pub(crate) options: Options,
}

impl Endpoint {
    /// No error repeats more of the URI than an option's name: in a malformed one, any other part
    /// may be the password.
    pub(crate) fn parse(uri: &str, protocol: Protocol) -> Result<Self, Error> {
        let [plain, tls] = [false, true].map(|secure| protocol.scheme(secure));
        let invalid = |cause: &str| {
            Error::config(format!("the RabbitMQ URI is not valid: {cause}")).with_fix(&format!(
                "write {plain}://user:password@host:port/vhost, and percent-encode any @ : / ? # % \
                 in the user, password and vhost"
            ))
        };
        let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
            Ok(text) => Ok(text.into_owned()),
            Err(_) => Err(invalid("a percent-encoded part is not UTF-8")),
        };
        let url = Url::parse(uri.trim()).map_err(|cause| invalid(&cause.to_string()))?;
        let secure = url.scheme() == tls;
        if !secure && url.scheme() != plain {
            return Err(invalid(&format!("it does not start with {plain}:// or {tls}://")));
        }
        let tail = &url[url::Position::BeforePath..];
        if tail.contains(['@', '#']) {
            return Err(invalid("it has an @ or a # after the host"));
        }
        if tail.contains("://") {
            return Err(invalid("it holds several URIs").with_fix("give them as a list"));
        }
        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string(),
            None => return Err(invalid("it names no host")),
        };
        let (user, password) = match (url.username(), url.password()) {
            ("", None) => ("guest".to_owned(), "guest".to_owned()),
            (user, password) => (decode(user)?, decode(password.unwrap_or_default())?),
        };
        let vhost = match url.path().strip_prefix('/').unwrap_or_default() {
            "" => "/".to_owned(),
            path => decode(path)?,
        };
        if vhost.len() > 255 {
            return Err(invalid("its vhost is longer than 255 bytes"));
        }
        let options = Options::parse(url.query().unwrap_or_default(), protocol, secure)?;
        if secure && !cfg!(feature = "tls") {
            return Err(crate::tls::not_built_in());
        }
        let port = url.port().unwrap_or(protocol.standard_port(secure));
        Ok(Self { protocol, secure, host, port, user, password, vhost, options })
    }

    /// The name that the broker's certificate must list.
    pub(crate) fn server_name(&self) -> &str {
        self.options.server_name.as_deref().unwrap_or(&self.host)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.protocol.scheme(self.secure);
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        let user = utf8_percent_encode(&self.user, RESERVED);
        let vhost = utf8_percent_encode(&self.vhost, RESERVED);
        write!(f, "{scheme}://{user}@{open}{}{close}:{}/{vhost}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(uri: &str) -> Endpoint {
        Endpoint::parse(uri, Protocol::Amqp).unwrap()
    }

    #[test]
    fn vhosts_are_decoded() {
        for uri in ["amqp://h", "amqp://h/", "amqp://h/%2f", "amqp://h/%2F?flag", " amqp://h//\r\n"]
        {
            assert_eq!(parse(uri).vhost, "/", "{uri}");
        }
        assert_eq!(parse("amqp://h/a%2Fb").vhost, "a/b");
    }

    #[test]
    fn credentials_are_decoded_and_default_to_guest() {
        let endpoint = parse("amqp://a%40b:p%40ss%3A%2F%23%25+%20w@h");
        assert_eq!((&*endpoint.user, &*endpoint.password), ("a@b", "p@ss:/#%+ w"));
        assert_eq!(endpoint.to_string(), "amqp://a%40b@h:5672/%2F");
        let endpoint = parse("AMQP://[::1]:1?heartbeat=30&frameMax=8192");
        assert_eq!((&*endpoint.password, &*endpoint.host), ("guest", "::1"));
        assert_eq!(endpoint.options.heartbeat, Some(std::time::Duration::from_secs(30)));
    }

    #[test]
    fn a_plaintext_uri_with_an_option_for_tls_is_refused() {
        for query in [
            "ssl=true",
            "SSL=1",
            "tls",
            "ssl_options=%7B%7D",
            "cacertfile=/ca.pem",
            "keyFile=k",
            "verify=verify_peer",
            "server_name_indication=h",
            "useSsl=yes",
            "a=1;tls=on",
            "protocol=amqps",
            "auth_mechanism=EXTERNAL",
            "ssl=false&certfile=c.pem",
        ] {
            let Err(error) = Endpoint::parse(&format!("amqp://h?{query}"), Protocol::Amqp) else {
                panic!("{query}")
            };
            assert!(error.fix().unwrap().contains("amqps://"), "{query}");
        }
        for query in ["ssl=false", "tls=0&verify=verify_none", "channel_max=9&locale=en_US"] {
            assert!(!parse(&format!("amqp://h?{query}")).secure);
        }
    }

    #[test]
    fn a_malformed_uri_is_refused_without_being_repeated() {
        for uri in [
            "amqp://u:p@secret:/#%+ w@h",
            "amqp://u:12/secret@h",
            "amqp://u:12?secret@h",
            "amqp://u:secret",
            "amqp://u:secret%ff@h",
            "amqp://u:secret@h?heartbeat=soon",
            "amqp://u:secret@one/,amqp://two",
            "secret:secret@h",
            "amqp:secret",
            "",
        ] {
            let Err(error) = Endpoint::parse(uri, Protocol::Amqp) else {
                panic!("{uri} was accepted")
            };
            assert!(!format!("{error:#} {error:?}").contains("secret"), "{error}");
        }
    }
}
