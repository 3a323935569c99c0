//! Reads the broker's frames. The decoders of `rabbitmq-stream-protocol` panic on a short string,
//! and hide some response codes.

use std::collections::HashMap;

use bytes::{Buf, Bytes};
use dispatcher_core::Fault;

use crate::fault::malformed;

/// The keys of frames.
pub(crate) mod key {
    pub(crate) const PUBLISH: u16 = 0x02;
    pub(crate) const PUBLISH_CONFIRM: u16 = 0x03;
    pub(crate) const PUBLISH_ERROR: u16 = 0x04;
    pub(crate) const DELIVER: u16 = 0x08;
    pub(crate) const METADATA_UPDATE: u16 = 0x10;
    pub(crate) const TUNE: u16 = 0x14;
    pub(crate) const CLOSE: u16 = 0x16;
    /// The bit that marks the response to a request.
    pub(crate) const RESPONSE: u16 = 0x8000;
    pub(crate) const PUBLISHER_SEQUENCE: u16 = RESPONSE | 0x05;
    /// It has no correlation id.
    pub(crate) const CREDIT_ERROR: u16 = RESPONSE | 0x09;
}

/// A frame, whose fields are taken in order.
pub(crate) struct Frame {
    pub(crate) key: u16,
    rest: Bytes,
}

impl Frame {
    /// `bytes` is what follows the frame's size.
    pub(crate) fn new(bytes: Bytes) -> Result<Self, Fault> {
        let mut frame = Self { key: 0, rest: bytes };
        frame.key = frame.u16()?;
        let _version = frame.u16()?;
        Ok(frame)
    }

    pub(crate) fn u8(&mut self) -> Result<u8, Fault> {
        self.rest.try_get_u8().map_err(|_| malformed())
    }

    pub(crate) fn u16(&mut self) -> Result<u16, Fault> {
        self.rest.try_get_u16().map_err(|_| malformed())
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Fault> {
        self.rest.try_get_u32().map_err(|_| malformed())
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Fault> {
        self.rest.try_get_u64().map_err(|_| malformed())
    }

    pub(crate) fn bytes(&mut self, count: usize) -> Result<Bytes, Fault> {
        if count <= self.rest.len() { Ok(self.rest.split_to(count)) } else { Err(malformed()) }
    }

    pub(crate) fn into_rest(self) -> Bytes {
        self.rest
    }

    /// A null string, whose length is -1, is read as an empty one.
    pub(crate) fn text(&mut self) -> Result<String, Fault> {
        let length = usize::try_from(self.u16()?.cast_signed()).unwrap_or(0);
        Ok(String::from_utf8_lossy(&self.bytes(length)?).into_owned())
    }

    pub(crate) fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Fault>,
    ) -> Result<C, Fault> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }

    pub(crate) fn properties(&mut self) -> Result<HashMap<String, String>, Fault> {
        self.list(|frame| Ok((frame.text()?, frame.text()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_is_cut_short_anywhere_is_an_error() {
        let whole = Bytes::from_static(b"\x80\x11\0\x01\0\0\0\x01\0\x01k\0\x02v1");
        let read = |length| Frame::new(whole.slice(..length))?.properties();
        assert_eq!(read(whole.len()).unwrap()["k"], "v1");
        assert!((0..whole.len()).all(|length| read(length) == Err(malformed())));
    }

    #[test]
    fn a_huge_count_allocates_nothing() {
        let mut frame = Frame::new(Bytes::from_static(b"\0\x03\0\x01\xff\xff\xff\xff")).unwrap();
        assert_eq!(frame.list::<_, Vec<_>>(Frame::u64), Err(malformed()));
    }
}
