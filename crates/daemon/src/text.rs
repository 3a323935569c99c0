//! Makes text safe to show: no password, and nothing that starts a new line or drives a terminal.

use std::fmt::Write;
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

/// Escapes what could end a line, drive a terminal or reverse the text. Within a JSON string the
/// escapes are valid JSON.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        let layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match c {
            '\n' => line.push_str("\\n"),
            '\r' => line.push_str("\\r"),
            '\t' => line.push_str("\\t"),
            _ if c.is_control() || layout => {
                let _ = write!(line, "\\u{:04x}", u32::from(c));
            }
            _ => line.push(c),
        }
    }
    line
}

/// Masks each URI within running text.
pub(crate) fn mask_words(text: &str) -> String {
    text.split_inclusive([' ', '"', '\\'])
        .map(|piece| {
            let word = piece.trim_end_matches([' ', '"', '\\']);
            if word.contains("://") { mask(word) + &piece[word.len()..] } else { piece.to_owned() }
        })
        .collect()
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

    #[test]
    fn masking_keeps_the_text_around_a_uri() {
        assert_eq!(
            mask_words(r#"{"at":"10:30","uri":"amqp://a:b@mq?token=t","by":"x@y"}"#),
            r#"{"at":"10:30","uri":"amqp://a:***@mq?token=***","by":"x@y"}"#
        );
    }

    #[test]
    fn text_cannot_leave_its_line() {
        assert_eq!(one_line("é\r\n\x1b[2J\u{2028}\u{85}"), r"é\r\n\u001b[2J\u2028\u0085");
    }
}
