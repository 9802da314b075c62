//! Borrowed views of messages and attributes.
//!
//! A view exists only once its length has been checked, so nothing here can panic. Like Linux,
//! the iterators stop at the first item whose length is impossible, and leave the rest unread.

use core::iter::FusedIterator;

use crate::{AttributeId, Header};

pub(crate) const ATTRIBUTE_HEADER_LEN: usize = 4;

/// Splits off an item of `len` bytes and skips its padding, which the last item may lack.
#[inline]
fn take<'a>(rest: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    let item = rest.get(..len)?;
    *rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some(item)
}

/// The messages in a datagram.
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    rest: &'a [u8],
}

impl<'a> Messages<'a> {
    /// Walks `datagram`.
    #[inline]
    pub const fn new(datagram: &'a [u8]) -> Self {
        Self { rest: datagram }
    }

    /// The bytes not yet walked. After the last message, those that form none.
    #[inline]
    pub const fn remainder(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = MessageView<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (header, len) = Header::decode(self.rest.first_chunk()?);
        let len = usize::try_from(len)
            .ok()
            .filter(|&len| len >= Header::LEN)?;
        let bytes = take(&mut self.rest, len)?;
        Some(MessageView { header, bytes })
    }
}

impl FusedIterator for Messages<'_> {}

/// One netlink message.
#[derive(Clone, Copy, Debug)]
pub struct MessageView<'a> {
    header: Header,
    bytes: &'a [u8],
}

impl<'a> MessageView<'a> {
    /// Its header.
    #[inline]
    pub const fn header(&self) -> Header {
        self.header
    }

    /// The whole message, header included and padding not.
    #[inline]
    pub const fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Its attributes, which in nldev follow the header at once.
    #[inline]
    pub fn attributes(&self) -> Attributes<'a> {
        Attributes::new(&self.bytes[Header::LEN..])
    }

    /// For an acknowledgement, an error or the end of a dump: 0, or Linux's errno as a positive number.
    pub fn status(&self) -> Option<i32> {
        match self.header.message_type() {
            Header::NLMSG_ERROR | Header::NLMSG_DONE => {
                let code = self.bytes[Header::LEN..].first_chunk()?;
                Some(i32::from_ne_bytes(*code).wrapping_neg())
            }
            _ => None,
        }
    }
}

/// The attributes in a message or in a nest.
#[derive(Clone, Debug)]
pub struct Attributes<'a> {
    rest: &'a [u8],
}

impl<'a> Attributes<'a> {
    /// Walks `bytes`.
    #[inline]
    pub const fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    /// The bytes not yet walked. After the last attribute, the ragged tail that Linux ignores.
    #[inline]
    pub const fn remainder(&self) -> &'a [u8] {
        self.rest
    }

    /// The attribute `id`. Of several the last counts, as in Linux.
    pub fn get(&self, id: AttributeId) -> Option<AttributeView<'a>> {
        self.clone().filter(|attribute| attribute.id() == id).last()
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = AttributeView<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let &[len_0, len_1, type_0, type_1] = self.rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([len_0, len_1]));
        if len < ATTRIBUTE_HEADER_LEN {
            return None;
        }
        Some(AttributeView {
            raw_type: u16::from_ne_bytes([type_0, type_1]),
            payload: &take(&mut self.rest, len)?[ATTRIBUTE_HEADER_LEN..],
        })
    }
}

impl FusedIterator for Attributes<'_> {}

/// One attribute. As in Linux, an integer is read from the start of a payload that may be longer.
#[doc(alias = "nlattr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttributeView<'a> {
    pub(crate) raw_type: u16,
    payload: &'a [u8],
}

impl<'a> AttributeView<'a> {
    /// Which attribute it is.
    #[inline]
    pub const fn id(&self) -> AttributeId {
        AttributeId::new(self.raw_type)
    }

    /// Its payload, without padding.
    #[inline]
    pub const fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Its first byte.
    #[inline]
    pub fn as_u8(&self) -> Option<u8> {
        self.payload.first().copied()
    }

    /// Its first four bytes.
    #[inline]
    pub fn as_u32(&self) -> Option<u32> {
        self.payload.first_chunk().copied().map(u32::from_ne_bytes)
    }

    /// Its first eight bytes.
    #[inline]
    pub fn as_u64(&self) -> Option<u64> {
        self.payload.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// The text before its first NUL, if it has one and that is UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        core::ffi::CStr::from_bytes_until_nul(self.payload)
            .ok()?
            .to_str()
            .ok()
    }

    /// Its payload as attributes.
    #[inline]
    pub const fn nested(&self) -> Attributes<'a> {
        Attributes::new(self.payload)
    }
}
