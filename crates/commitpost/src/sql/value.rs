//! Parameters and results.

use super::{Error, ErrorKind};

/// A boolean is 0 or 1, and a PostgreSQL `timestamptz` result is microseconds since 1970.
/// PostgreSQL reads a parameter other than bytes as it would a quoted literal in that place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Value {
    #[default]
    Null,
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
}

impl Value {
    pub fn len(&self) -> usize {
        match self {
            Self::Null => 0,
            Self::Int(_) => 8,
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

macro_rules! convert {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

convert!(i64 => Int, i32 => Int, u32 => Int, u8 => Int, bool => Int);
convert!(String => Text, &String => Text, &str => Text, Vec<u8> => Bytes, &[u8] => Bytes);

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row(pub Vec<Value>);

impl Row {
    pub fn int(&self, column: usize) -> Result<i64, Error> {
        self.opt_int(column)?.ok_or_else(|| mismatch(column))
    }

    pub fn opt_int(&self, column: usize) -> Result<Option<i64>, Error> {
        match self.0.get(column) {
            Some(Value::Int(number)) => Ok(Some(*number)),
            Some(Value::Null) => Ok(None),
            _ => Err(mismatch(column)),
        }
    }

    pub fn text(&self, column: usize) -> Result<&str, Error> {
        self.opt_text(column)?.ok_or_else(|| mismatch(column))
    }

    pub fn opt_text(&self, column: usize) -> Result<Option<&str>, Error> {
        match self.0.get(column) {
            Some(Value::Text(text)) => Ok(Some(text)),
            // On MySQL our keys are stored as bytes.
            Some(Value::Bytes(bytes)) => str::from_utf8(bytes).map(Some).or(Err(mismatch(column))),
            Some(Value::Null) => Ok(None),
            _ => Err(mismatch(column)),
        }
    }

    pub fn bytes(&self, column: usize) -> Result<&[u8], Error> {
        match self.0.get(column) {
            Some(Value::Bytes(bytes)) => Ok(bytes),
            Some(Value::Text(text)) => Ok(text.as_bytes()),
            _ => Err(mismatch(column)),
        }
    }

    /// The bytes in the row's values.
    pub fn size(&self) -> usize {
        self.0.iter().map(Value::len).sum()
    }
}

fn mismatch(column: usize) -> Error {
    let text = format!("column {} of a result has an unexpected type", column + 1);
    Error::new(ErrorKind::Statement, text)
}
