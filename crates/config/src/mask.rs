//! Hides passwords in text that is shown.

use std::ops::Range;

const HIDDEN: &str = "***";

/// Hides the secrets in a value that may be a URI, however badly it is formed.
///
/// It does not parse, since the URIs that end up in errors are those that a parser refuses.
pub fn mask(value: &str) -> String {
    // Both kinds are found in the original, since either can hold the other's delimiters.
    let secrets: Vec<_> = password(value).into_iter().chain(secret_options(value)).collect();
    let is_secret = |at: usize| secrets.iter().any(|span| span.contains(&at));
    let mut text = String::new();
    for (at, c) in value.char_indices() {
        if !is_secret(at) {
            text.push(c);
        } else if at == 0 || !is_secret(at - 1) {
            text.push_str(HIDDEN);
        }
    }
    text
}

fn password(value: &str) -> Option<Range<usize>> {
    let at = value.rfind('@')?;
    let user = value.find("://").map(|scheme| scheme + 3).filter(|user| *user <= at).unwrap_or(0);
    Some(user + value[user..at].find(':')? + 1..at)
}

fn secret_options(value: &str) -> Vec<Range<usize>> {
    const SECRET: [&str; 4] = ["password", "secret", "token", "authmechanismproperties"];
    let Some(question) = value.find('?') else { return Vec::new() };
    let (mut start, mut spans) = (question + 1, Vec::new());
    for option in value[start..].split('&') {
        if let Some((name, _)) = option.split_once('=')
            && SECRET.iter().any(|word| name.to_lowercase().contains(word))
        {
            spans.push(start + name.len() + 1..start + option.len());
        }
        start += option.len() + 1;
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_even_where_they_were_not_encoded() {
        for (uri, shown) in [
            ("amqp://app:s3cret@mq/%2f", "amqp://app:***@mq/%2f"),
            ("mongodb://app:p@ss:/#%+ w?x@a:1,b:2/db", "mongodb://app:***@a:1,b:2/db"),
            ("mongodb://db:1/?keyPassword=a@s3cret&w=1", "mongodb://db:***&w=1"),
            ("amqp://app:pé@mq?password=a@s3cret", "amqp://app:***"),
            ("app:s3cret@mq", "app:***@mq"),
            ("mongodb://db:27017/?replicaSet=rs", "mongodb://db:27017/?replicaSet=rs"),
            (
                "mongodb://db/?tls=true&tlsCertificateKeyFilePassword=s3cret",
                "mongodb://db/?tls=true&tlsCertificateKeyFilePassword=***",
            ),
        ] {
            assert_eq!(mask(uri), shown);
        }
    }
}
