//! JSON's scalars, appended to a buffer.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use uuid::Uuid;

/// RFC 3339 has four digits for the year.
pub(crate) const LAST_MILLIS_OF_9999: i64 = 253_402_300_799_999;

const HEX: &[u8; 16] = b"0123456789abcdef";

pub(crate) trait Output {
    /// Text that is JSON already.
    fn raw(&mut self, json: &str);
    fn wrapped(&mut self, before: &str, inner: impl FnOnce(&mut Self), after: &str);
    fn integer(&mut self, number: impl itoa::Integer);
    /// A quoted string, with the escapes of `JSON.stringify` and U+FFFD for invalid UTF-8.
    fn string(&mut self, text: impl AsRef<[u8]>);
    /// Writes as [`string`](Self::string) does, and says whether the bytes were valid UTF-8.
    fn checked_string(&mut self, text: &[u8]) -> bool;
    fn hex(&mut self, bytes: &[u8]);
    fn base64(&mut self, bytes: &[u8]);
    fn uuid(&mut self, uuid: Uuid);
    /// A quoted UTC time. A year outside 0 to 9999 has a sign and six digits, as in JavaScript.
    fn date(&mut self, millis: i64, with_fraction: bool);
}

impl Output for Vec<u8> {
    #[inline]
    fn raw(&mut self, json: &str) {
        self.extend_from_slice(json.as_bytes());
    }

    #[inline]
    fn wrapped(&mut self, before: &str, inner: impl FnOnce(&mut Self), after: &str) {
        self.raw(before);
        inner(self);
        self.raw(after);
    }

    fn integer(&mut self, number: impl itoa::Integer) {
        self.raw(itoa::Buffer::new().format(number));
    }

    #[inline]
    fn string(&mut self, text: impl AsRef<[u8]>) {
        self.checked_string(text.as_ref());
    }

    #[inline]
    fn checked_string(&mut self, text: &[u8]) -> bool {
        let mut is_valid = true;
        self.push(b'"');
        if !any(text, |byte| needs_escape(byte) | !byte.is_ascii()) {
            self.extend_from_slice(text);
        } else if str::from_utf8(text).is_ok() {
            escape(self, text);
        } else {
            is_valid = false;
            escape(self, String::from_utf8_lossy(text).as_bytes());
        }
        self.push(b'"');
        is_valid
    }

    fn hex(&mut self, bytes: &[u8]) {
        self.wrapped("\"", |out| out.extend(bytes.iter().flat_map(|&byte| nibbles(byte))), "\"");
    }

    fn base64(&mut self, bytes: &[u8]) {
        self.wrapped("\"", |out| out.raw(&STANDARD.encode(bytes)), "\"");
    }

    fn uuid(&mut self, uuid: Uuid) {
        let mut buffer = Uuid::encode_buffer();
        self.wrapped("\"", |out| out.raw(uuid.hyphenated().encode_lower(&mut buffer)), "\"");
    }

    fn date(&mut self, millis: i64, with_fraction: bool) {
        const DAY: i64 = 86_400_000;
        let (year, month, day) = calendar_date(millis.div_euclid(DAY));
        let time = millis.rem_euclid(DAY);
        match year {
            0..=9999 => digits::<4>(self, "\"", year),
            ..0 => digits::<6>(self, "\"-", -year),
            _ => digits::<6>(self, "\"+", year),
        }
        digits::<2>(self, "-", month);
        digits::<2>(self, "-", day);
        digits::<2>(self, "T", time / 3_600_000);
        digits::<2>(self, ":", time / 60_000 % 60);
        digits::<2>(self, ":", time / 1000 % 60);
        if with_fraction {
            digits::<3>(self, ".", time % 1000);
        }
        self.raw("Z\"");
    }
}

/// With no early exit, the compiler turns this into vector instructions.
#[inline]
fn any(bytes: &[u8], test: impl Fn(u8) -> bool) -> bool {
    bytes.iter().fold(false, |found, &byte| found | test(byte))
}

#[inline]
fn needs_escape(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

fn escape(out: &mut Vec<u8>, text: &[u8]) {
    for block in text.chunks(32) {
        if !any(block, needs_escape) {
            out.extend_from_slice(block);
            continue;
        }
        for &byte in block {
            match byte {
                b'"' | b'\\' => out.extend([b'\\', byte]),
                0x08 => out.raw("\\b"),
                0x0c => out.raw("\\f"),
                b'\n' => out.raw("\\n"),
                b'\r' => out.raw("\\r"),
                b'\t' => out.raw("\\t"),
                _ if byte < 0x20 => out.wrapped("\\u00", |out| out.extend(nibbles(byte)), ""),
                _ => out.push(byte),
            }
        }
    }
}

fn nibbles(byte: u8) -> [u8; 2] {
    [HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]
}

#[inline]
fn digits<const WIDTH: usize>(out: &mut Vec<u8>, before: &str, mut number: i64) {
    let mut digits = [b'0'; WIDTH];
    for digit in digits.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
    }
    out.raw(before);
    out.extend_from_slice(&digits);
}

/// The Gregorian year, month and day. Date crates stop short of JavaScript's 275,760 years.
fn calendar_date(days_since_1970: i64) -> (i64, i64, i64) {
    // Counting from 1 March of year 0 puts each leap day at the very end of its cycle.
    let days = days_since_1970 + 719_468;
    let mut year = days.div_euclid(146_097) * 400;
    let mut day = days.rem_euclid(146_097);
    for (years, length, last) in [(100, 36_524, 3), (4, 1461, 24), (1, 365, 3)] {
        let cycles = (day / length).min(last);
        year += cycles * years;
        day -= cycles * length;
    }
    // From March on, every five months have 153 days.
    let month = (day * 5 + 2) / 153;
    let day = day - (month * 153 + 2) / 5 + 1;
    if month < 10 { (year, month + 3, day) } else { (year + 1, month - 9, day) }
}
