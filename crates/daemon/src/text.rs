//! Makes text safe to show: no password, and nothing that starts a new line or drives a terminal.

use std::fmt::Write;

use dispatcher_config::mask;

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
pub fn mask_words(text: &str) -> String {
    text.split_inclusive([' ', '"', '\\'])
        .map(|piece| {
            let word = piece.trim_end_matches([' ', '"', '\\']);
            if word.contains("://") { mask(word) + &piece[word.len()..] } else { piece.to_owned() }
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
