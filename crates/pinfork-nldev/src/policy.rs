//! What an attribute holds, and Linux's check of a request's attributes (`lib/nlattr.c`).

/// The type of an attribute's value. Integers are in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    /// An unsigned byte.
    U8,
    /// An unsigned 32-bit integer.
    U32,
    /// An unsigned 64-bit integer.
    U64,
    /// A signed 32-bit integer.
    S32,
    /// A signed 64-bit integer.
    S64,
    /// Text that ends in a NUL.
    String,
    /// Further attributes.
    Nest,
    /// Bytes with no structure that nldev knows.
    Bytes,
}

/// An attribute's type, and the lengths that Linux accepts for it in a request.
#[doc(alias = "nla_policy")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    value_type: Type,
    min_len: u8,
    /// For strings; 0 is no limit.
    max_len: u8,
}

/// How an attribute breaks its [`Policy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// It is too short or too long, which Linux reports as `ERANGE`.
    #[error("the attribute has the wrong length for its type")]
    Length,
    /// A string has no NUL within its limit, which Linux reports as `EINVAL`.
    #[error("the string attribute has no NUL within its limit")]
    Unterminated,
}

impl Policy {
    pub(crate) const fn of(value_type: Type) -> Self {
        let min_len = match value_type {
            Type::U8 => 1,
            Type::U32 | Type::S32 | Type::Nest => 4,
            Type::U64 | Type::S64 => 8,
            Type::String | Type::Bytes => 0,
        };
        Self {
            value_type,
            min_len,
            max_len: 0,
        }
    }

    pub(crate) const fn at_least(self, min_len: u8) -> Self {
        Self { min_len, ..self }
    }

    pub(crate) const fn at_most(self, max_len: u8) -> Self {
        Self { max_len, ..self }
    }

    /// For the attributes that Linux sends but left out of its policy.
    pub(crate) const fn unchecked(self) -> Self {
        self.at_least(0)
    }

    /// The type of the value.
    pub const fn value_type(self) -> Type {
        self.value_type
    }

    /// The longest string that a request may carry, not counting its NUL.
    pub const fn max_len(self) -> Option<usize> {
        match self.max_len {
            0 => None,
            len => Some(len as usize),
        }
    }

    /// Checks a payload as Linux does in the commands that only read: an integer may be
    /// longer than its type, and the content of a nest is not looked at.
    #[doc(alias = "validate_nla")]
    pub fn check(self, payload: &[u8]) -> Result<(), Violation> {
        let fits = match self.value_type {
            Type::String => {
                let max_len = self.max_len().unwrap_or(payload.len());
                if !payload.iter().take(max_len + 1).any(|&byte| byte == 0) {
                    return Err(Violation::Unterminated);
                }
                payload.strip_suffix(&[0]).unwrap_or(payload).len() <= max_len
            }
            Type::Nest if payload.is_empty() => true,
            _ => payload.len() >= usize::from(self.min_len),
        };
        if fits { Ok(()) } else { Err(Violation::Length) }
    }
}
