//! Times and durations as config and reports spell them.

use std::time::Duration;

use dispatcher_core::Start;
use dispatcher_core::bson::DateTime;

/// RFC 3339, in UTC.
pub fn format_time(time: DateTime) -> String {
    time.try_to_rfc3339_string().unwrap_or_else(|_| format!("{} ms", time.timestamp_millis()))
}

/// The two largest units, such as `3h 12m`.
pub fn format_duration(duration: Duration) -> String {
    let text = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Reads an RFC 3339 time with its zone.
pub fn parse_time(text: &str) -> Result<DateTime, &'static str> {
    let mut text = text.trim().to_uppercase().replacen(' ', "T", 1);
    // `date +%z` writes the offset without its colon.
    if let [.., b'+' | b'-', _, _, b'0'..=b'9', b'0'..=b'9'] = text.as_bytes() {
        text.insert(text.len() - 2, ':');
    }
    DateTime::parse_rfc3339_str(text)
        .map_err(|_| "it must be an RFC 3339 time with its zone, such as 2025-03-01T12:00:00Z")
}

/// Reads `now`, `beginning` or a time.
pub fn parse_start(text: &str) -> Result<Start, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "now" => Ok(Start::Now),
        "beginning" => Ok(Start::Beginning),
        time => parse_time(time).map(Start::Time).map_err(
            |_| "it must be now, beginning, or an RFC 3339 time such as 2025-03-01T12:00:00Z",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone_in_any_usual_spelling() {
        let noon = Ok(DateTime::from_millis(1_740_830_400_000));
        for text in
            ["2025-03-01T12:00:00Z", " 2025-03-01 17:30:00+05:30", "2025-03-01t07:00:00-0500"]
        {
            assert_eq!(parse_time(text), noon, "{text}");
        }
        for text in ["2025-03-01", "2025-03-01T12:00:00", "01-03-2025", "+é00", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
