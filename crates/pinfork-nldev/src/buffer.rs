//! The kinds of buffer that a [`Writer`](crate::Writer) fills.

use alloc::vec::Vec;

/// An enum and not a trait, so that one `Writer` type, and so one closure, serves both.
#[derive(Debug)]
#[allow(unreachable_pub, reason = "`AsBuffer` returns it")]
pub enum Buffer<'a> {
    Vec(&'a mut Vec<u8>),
    #[cfg(feature = "bytes")]
    Bytes(&'a mut bytes::BytesMut),
}

/// A `Vec<u8>` or a `BytesMut`. No other crate can name it, so there are no others.
#[allow(unreachable_pub, reason = "it bounds public functions")]
pub trait AsBuffer {
    fn as_buffer(&mut self) -> Buffer<'_>;
}

impl AsBuffer for Vec<u8> {
    #[inline]
    fn as_buffer(&mut self) -> Buffer<'_> {
        Buffer::Vec(self)
    }
}

#[cfg(feature = "bytes")]
impl AsBuffer for bytes::BytesMut {
    #[inline]
    fn as_buffer(&mut self) -> Buffer<'_> {
        Buffer::Bytes(self)
    }
}

macro_rules! on_either {
    ($buffer:expr, $bytes:ident => $work:expr) => {
        match $buffer {
            Buffer::Vec($bytes) => $work,
            #[cfg(feature = "bytes")]
            Buffer::Bytes($bytes) => $work,
        }
    };
}

impl Buffer<'_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        on_either!(self, bytes => bytes.len())
    }

    #[inline]
    pub(crate) fn extend_from_slice(&mut self, more: &[u8]) {
        on_either!(self, bytes => bytes.extend_from_slice(more));
    }

    /// Cuts it, or pads it with zeros.
    #[inline]
    pub(crate) fn resize(&mut self, len: usize) {
        on_either!(self, bytes => bytes.resize(len, 0));
    }

    #[inline]
    pub(crate) fn overwrite(&mut self, at: usize, new: &[u8]) {
        on_either!(self, bytes => bytes[at..at + new.len()].copy_from_slice(new));
    }
}
