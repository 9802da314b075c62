//! Writing messages and attributes into the caller's buffer.

use crate::buffer::{AsBuffer, Buffer};
use crate::view::ATTRIBUTE_HEADER_LEN;
use crate::{AttributeId, AttributeView, Header};

pub(crate) const NLA_F_NESTED: u16 = 1 << 15;

/// Appends attributes to a buffer, which allocates only if it has to grow.
///
/// An attribute's length has 16 bits. One that is longer fails the whole of
/// [`message`](Self::message) or [`attributes`](Self::attributes), and the buffer is left as it was.
#[derive(Debug)]
pub struct Writer<'a> {
    buffer: Buffer<'a>,
    start: usize,
    too_long: bool,
}

/// An attribute's payload is longer than 65,531 bytes, or a message than 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a netlink attribute cannot hold more than 65,531 bytes")]
#[non_exhaustive]
pub struct TooLong;

impl Writer<'_> {
    /// Appends a message to `buffer`, which is a `Vec<u8>` or a `BytesMut`, and returns its length.
    #[inline]
    pub fn message(
        buffer: &mut impl AsBuffer,
        header: Header,
        fill: impl FnOnce(&mut Writer<'_>),
    ) -> Result<usize, TooLong> {
        Writer::fill(buffer.as_buffer(), |writer| {
            writer.put_message(header, fill)
        })
    }

    /// Appends attributes without a header to `buffer`, and returns their length.
    #[inline]
    pub fn attributes(
        buffer: &mut impl AsBuffer,
        fill: impl FnOnce(&mut Writer<'_>),
    ) -> Result<usize, TooLong> {
        Writer::fill(buffer.as_buffer(), fill)
    }

    #[inline]
    fn fill(buffer: Buffer<'_>, fill: impl FnOnce(&mut Writer<'_>)) -> Result<usize, TooLong> {
        let mut writer = Writer {
            start: buffer.len(),
            buffer,
            too_long: false,
        };
        fill(&mut writer);
        if writer.too_long {
            writer.buffer.resize(writer.start);
            return Err(TooLong);
        }
        Ok(writer.written())
    }

    #[inline]
    fn put_message(&mut self, header: Header, fill: impl FnOnce(&mut Self)) {
        self.buffer.extend_from_slice(&header.encode());
        fill(self);
        match u32::try_from(self.written()) {
            Ok(len) => self.buffer.overwrite(self.start, &len.to_ne_bytes()),
            Err(_) => self.too_long = true,
        }
    }

    /// How many bytes it has written, a header included.
    #[inline]
    pub fn written(&self) -> usize {
        self.buffer.len() - self.start
    }

    /// Appends bytes that are no attribute, such as the body of an error, and pads them.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
        self.buffer
            .extend_from_slice(&[0; 3][..bytes.len().wrapping_neg() % 4]);
    }

    /// Appends a one-byte attribute.
    #[inline]
    pub fn u8(&mut self, id: AttributeId, value: u8) {
        let [len_0, len_1] = 5u16.to_ne_bytes();
        let [id_0, id_1] = id.number().to_ne_bytes();
        self.buffer
            .extend_from_slice(&[len_0, len_1, id_0, id_1, value, 0, 0, 0]);
    }

    /// Appends a four-byte attribute.
    #[inline]
    pub fn u32(&mut self, id: AttributeId, value: u32) {
        self.bytes(id, &value.to_ne_bytes());
    }

    /// Appends an eight-byte attribute. Like Linux on x86-64 and arm64, it adds no padding before it.
    #[inline]
    pub fn u64(&mut self, id: AttributeId, value: u64) {
        self.bytes(id, &value.to_ne_bytes());
    }

    /// Appends text and its NUL.
    #[inline]
    pub fn string(&mut self, id: AttributeId, text: &str) {
        self.put_string(id.number(), text);
    }

    /// Appends an attribute with any payload.
    #[inline]
    pub fn bytes(&mut self, id: AttributeId, payload: &[u8]) {
        self.put_bytes(id.number(), payload);
    }

    /// Appends an attribute as it was read, flag bits included.
    pub fn copy(&mut self, attribute: AttributeView<'_>) {
        self.put_bytes(attribute.raw_type, attribute.payload());
    }

    /// Appends a nest marked `NLA_F_NESTED`, as requests must have it.
    #[doc(alias = "nla_nest_start")]
    #[inline]
    pub fn nest(&mut self, id: AttributeId, fill: impl FnOnce(&mut Self)) {
        self.put(id.number() | NLA_F_NESTED, fill);
    }

    /// Appends a nest without that mark, as Linux's older replies have it.
    #[doc(alias = "nla_nest_start_noflag")]
    #[inline]
    pub fn unmarked_nest(&mut self, id: AttributeId, fill: impl FnOnce(&mut Self)) {
        self.put(id.number(), fill);
    }

    #[inline]
    pub(crate) fn put_string(&mut self, raw_type: u16, text: &str) {
        self.put(raw_type, |writer| {
            writer.buffer.extend_from_slice(text.as_bytes());
            writer.buffer.extend_from_slice(&[0]);
        });
    }

    #[inline]
    pub(crate) fn put_bytes(&mut self, raw_type: u16, payload: &[u8]) {
        self.put(raw_type, |writer| writer.buffer.extend_from_slice(payload));
    }

    #[inline]
    pub(crate) fn put(&mut self, raw_type: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.buffer.len();
        let [type_0, type_1] = raw_type.to_ne_bytes();
        let header: [u8; ATTRIBUTE_HEADER_LEN] = [0, 0, type_0, type_1];
        self.buffer.extend_from_slice(&header);
        fill(self);
        let len = self.buffer.len() - start;
        match u16::try_from(len) {
            Ok(len) => self.buffer.overwrite(start, &len.to_ne_bytes()),
            Err(_) => self.too_long = true,
        }
        self.buffer.resize(start + len.next_multiple_of(4));
    }
}
