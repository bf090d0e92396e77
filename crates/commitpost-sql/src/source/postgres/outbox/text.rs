//! How a column's text, from the log or from a query, becomes the value that polling gives for it.

use commitpost::sql::Value;

use crate::source::outbox::TableColumn;

#[derive(Clone, Copy)]
pub(super) enum TextForm {
    Integer,
    Bytes,
    Padded,
    Text,
}

impl TextForm {
    pub fn of(column: &TableColumn) -> Self {
        match column.type_name.as_str() {
            _ if column.is_integer() => Self::Integer,
            "bytea" => Self::Bytes,
            "character" => Self::Padded,
            _ => Self::Text,
        }
    }

    /// A column whose type has changed since the row was logged keeps its text.
    pub fn value(self, text: &str) -> Value {
        let converted = match self {
            Self::Integer => text.parse().ok().map(Value::Int),
            Self::Bytes => text.strip_prefix("\\x").and_then(unhex).map(Value::Bytes),
            Self::Padded => Some(text.trim_end_matches(' ').into()),
            Self::Text => None,
        };
        converted.unwrap_or_else(|| text.into())
    }
}

pub(super) fn unhex(digits: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (pairs, _) = digits.as_bytes().as_chunks();
    let mut bytes = Vec::with_capacity(pairs.len());
    for &[high, low] in pairs {
        bytes.push((digit(high)? << 4 | digit(low)?) as u8);
    }
    Some(bytes)
}
