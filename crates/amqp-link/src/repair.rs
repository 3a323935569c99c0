//! Rewrites the frames of a message whose routing key or properties are not UTF-8, or whose
//! headers are nested too deep.

/// The header that marks a repaired message. Its bytes are the routing key as a short string, if
/// that was repaired, and then the property flags and the properties as the broker sent them.
pub const ORIGINAL_PROPERTIES: &str = "original-properties";

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const FRAME_END: u8 = 0xce;
/// The class and method ids of `basic.deliver` and `basic.get-ok`.
const DELIVER: [u8; 4] = [0, 60, 0, 60];
const GET_OK: [u8; 4] = [0, 60, 0, 71];
/// Where the property flags start: after the frame header, the class, the weight and the body size.
const FLAGS: usize = 7 + 12;
const HAS_HEADERS: u16 = 1 << 13;
/// Headers that are nested deeper are left out, since amqprs reads them by recursion.
const MAX_DEPTH: u32 = 64;

/// Replaces each byte that is not UTF-8 with `?`. `original_key` carries a repaired routing key
/// from a message's first frame to its second.
pub(crate) fn repair(mut frame: Vec<u8>, original_key: &mut Option<Vec<u8>>) -> Vec<u8> {
    match frame.first() {
        Some(&METHOD_FRAME) => *original_key = repair_routing_key(&mut frame),
        Some(&HEADER_FRAME) => {
            return repair_properties(&frame, original_key.take()).unwrap_or(frame);
        }
        _ => {}
    }
    frame
}

/// Returns the original key if it had to be changed.
fn repair_routing_key(frame: &mut [u8]) -> Option<Vec<u8>> {
    let mut fields = Fields::new(frame.get_mut(7..)?);
    match <[u8; 4]>::try_from(fields.take(4)?).ok()? {
        DELIVER => fields.text(1)?,
        GET_OK => {}
        _ => return None,
    }
    // The delivery tag, the redelivered flag and the exchange.
    fields.take(9)?;
    fields.text(1)?;
    let original = fields.rest.get(..=usize::from(*fields.rest.first()?))?.to_vec();
    fields.text(1)?;
    fields.changed.then_some(original)
}

/// Returns a new frame if the message needs one.
fn repair_properties(frame: &[u8], original_key: Option<Vec<u8>>) -> Option<Vec<u8>> {
    let original = frame.get(FLAGS..frame.len() - 1)?;
    let (flags, properties) = original.split_first_chunk()?;
    let (flags, mut properties) = (u16::from_be_bytes(*flags), properties.to_vec());

    let total = properties.len();
    let mut fields = Fields::new(&mut properties);
    let (mut table, mut is_table_readable) = (0..0, true);
    for bit in (2..16).rev() {
        let start = total - fields.rest.len();
        match bit {
            _ if flags & (1 << bit) == 0 => {}
            13 => is_table_readable = fields.nested(true, 0).is_some(),
            // The delivery mode and the priority, and the timestamp.
            12 | 11 => drop(fields.take(1)?),
            6 => drop(fields.take(8)?),
            _ => fields.text(1)?,
        }
        if bit == 13 {
            table = start..total - fields.rest.len();
        }
    }
    if !fields.changed && is_table_readable && original_key.is_none() {
        return None;
    }

    let headers = properties[table.clone()].get(4..).filter(|_| is_table_readable);
    let headers = [
        headers.unwrap_or_default(),
        &[ORIGINAL_PROPERTIES.len() as u8],
        ORIGINAL_PROPERTIES.as_bytes(),
        b"x",
        &with_size(&[&original_key.unwrap_or_default(), original].concat()),
    ];
    let headers = with_size(&headers.concat());
    properties.splice(table, headers);
    let payload = [&frame[7..FLAGS], &(flags | HAS_HEADERS).to_be_bytes(), &properties].concat();
    Some([&frame[..3], &with_size(&payload), &[FRAME_END]].concat())
}

fn with_size(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Reads AMQP fields, and repairs their text in place. `None` means that they are malformed.
struct Fields<'a> {
    rest: &'a mut [u8],
    changed: bool,
}

impl<'a> Fields<'a> {
    fn new(rest: &'a mut [u8]) -> Self {
        Self { rest, changed: false }
    }

    fn take(&mut self, length: usize) -> Option<&'a mut [u8]> {
        self.rest.split_off_mut(..length)
    }

    /// Takes bytes that follow their length, which is `width` bytes wide.
    fn sized(&mut self, width: usize) -> Option<&'a mut [u8]> {
        let length = self.take(width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        self.take(length)
    }

    fn text(&mut self, width: usize) -> Option<()> {
        let mut text = self.sized(width)?;
        while let Err(error) = std::str::from_utf8(text) {
            text[error.valid_up_to()] = b'?';
            text = &mut text[error.valid_up_to()..];
            self.changed = true;
        }
        Some(())
    }

    /// Takes a table, whose values have names, or an array.
    fn nested(&mut self, has_names: bool, depth: u32) -> Option<()> {
        let mut items = Fields::new(self.sized(4).filter(|_| depth < MAX_DEPTH)?);
        while !items.rest.is_empty() {
            if has_names {
                items.text(1)?;
            }
            items.value(depth + 1)?;
        }
        self.changed |= items.changed;
        Some(())
    }

    fn value(&mut self, depth: u32) -> Option<()> {
        let width = match self.take(1)?[0] {
            b'S' => return self.text(4),
            b'x' => return self.sized(4).map(drop),
            b'F' => return self.nested(true, depth),
            b'A' => return self.nested(false, depth),
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'd' | b'T' => 8,
            _ => return None,
        };
        self.take(width).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame with the headers `table` and the correlation id `id`.
    fn frame(table: &[u8], id: &[u8]) -> Vec<u8> {
        let payload = [&[0; 12][..], &[0x24, 0], &with_size(table), &[id.len() as u8], id].concat();
        [&[HEADER_FRAME, 0, 1][..], &with_size(&payload), &[FRAME_END]].concat()
    }

    fn marker(original: &[u8]) -> Vec<u8> {
        let bytes = with_size(&original[FLAGS..original.len() - 1]);
        [b"\x13original-propertiesx", &bytes[..]].concat()
    }

    #[test]
    fn a_readable_frame_is_unchanged() {
        let readable = frame("\x01aS\0\0\0\x02é\x01bx\0\0\0\x01\0".as_bytes(), b"id");
        assert_eq!(repair(readable.clone(), &mut None), readable);
    }

    #[test]
    fn text_is_repaired_at_any_depth_and_the_original_is_kept() {
        let original = frame(b"\x01\xffA\0\0\0\x07S\0\0\0\x02a\xe9", b"caf\xe9");
        let table = [b"\x01?A\0\0\0\x07S\0\0\0\x02a?", &marker(&original)[..]].concat();
        assert_eq!(repair(original, &mut None), frame(&table, b"caf?"));
    }

    #[test]
    fn headers_that_are_nested_too_deep_are_left_out() {
        let deep = (0..100).fold(b"V".to_vec(), |inner, _| [b"A", &with_size(&inner)[..]].concat());
        let original = frame(&[b"\x01a", &deep[..]].concat(), b"id");
        assert_eq!(repair(original.clone(), &mut None), frame(&marker(&original), b"id"));
    }

    #[test]
    fn no_damage_to_a_frame_causes_a_panic() {
        let whole = frame(b"\x01aF\0\0\0\x09\x01bS\0\0\0\x02a\xe9", b"id");
        for (at, byte) in (0..whole.len()).flat_map(|at| [0, 1, 60, 0xff].map(|byte| (at, byte))) {
            let mut damaged = whole.clone();
            damaged[at] = byte;
            assert_eq!(repair(damaged[..=at].to_vec(), &mut None)[0], damaged[0]);
            assert_eq!(repair(damaged.clone(), &mut None)[0], damaged[0]);
        }
    }
}
