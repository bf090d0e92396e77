//! Reads the numbers and strings of the protocol and the binlog, and never past the end.

use commitpost::sql::{Error, ErrorKind};

/// The bytes ended early, or hold a value that the format does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

impl From<Malformed> for Error {
    fn from(_: Malformed) -> Self {
        let text = "the answer is not in MySQL's protocol. Check the host and port in the URL";
        Self::new(ErrorKind::Unavailable, text)
    }
}

/// What is still unread.
#[derive(Clone, Copy)]
pub(crate) struct ByteCursor<'a>(pub &'a [u8]);

impl<'a> ByteCursor<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.0.split_off_first().copied().ok_or(Malformed)
    }

    /// An unsigned number of up to 8 bytes, least significant first.
    pub fn little(&mut self, width: usize) -> Result<u64, Malformed> {
        let bytes = self.take(width)?.iter().rev();
        Ok(bytes.fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// The same, most significant first.
    pub fn big(&mut self, width: usize) -> Result<u64, Malformed> {
        let bytes = self.take(width)?.iter();
        Ok(bytes.fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// A signed number of 1 to 8 bytes, least significant first.
    pub fn signed(&mut self, width: usize) -> Result<i64, Malformed> {
        let spare = 64 - 8 * width;
        Ok((self.little(width)? << spare).cast_signed() >> spare)
    }

    /// A length-encoded number.
    pub fn packed(&mut self) -> Result<u64, Malformed> {
        match self.byte()? {
            small @ 0..=250 => Ok(small.into()),
            252 => self.little(2),
            253 => self.little(3),
            254 => self.little(8),
            251 | 255 => Err(Malformed),
        }
    }

    /// Bytes after their length-encoded count.
    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let count = self.packed()?;
        self.take(count.try_into().or(Err(Malformed))?)
    }

    /// Bytes up to a NUL, or to the end.
    pub fn terminated(&mut self) -> &'a [u8] {
        let mut parts = self.0.splitn(2, |&byte| byte == 0);
        let first = parts.next().unwrap_or_default();
        self.0 = parts.next().unwrap_or_default();
        first
    }
}

pub(crate) fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    match u8::try_from(bytes.len()) {
        Ok(small @ 0..=250) => out.push(small),
        Ok(_) | Err(_) => {
            out.push(254);
            out.extend((bytes.len() as u64).to_le_bytes());
        }
    }
    out.extend_from_slice(bytes);
}

/// Bit `index` of a bitmap that starts with the least significant.
pub(crate) fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap
        .get(index / 8)
        .is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
