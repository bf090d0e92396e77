//! Values that are not UTF-8, which a `SQL_ASCII` database can hold. Only their events are parked.
//!
//! Each stray byte stands as a character for private use, so that rows keep their shape, keys stay
//! apart, and a snapshot can go on from such a key.

use std::borrow::Cow;

use commitpost_core::Event;
use postgres_protocol::escape::escape_literal;

/// The byte `0xFC` is `U+F7FC`.
const STAND_INS: u32 = 0xF700;

/// Starts a key that is stored as escapes. No text from PostgreSQL has it.
const ESCAPED: char = '\0';

/// Borrowed if the bytes are UTF-8.
pub(super) fn text(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        let stand_in = |&byte: &u8| char::from_u32(STAND_INS + u32::from(byte));
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().filter_map(stand_in));
    }
    text.into()
}

fn stray_byte(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(STAND_INS)?);
    byte.ok().filter(|byte| !byte.is_ascii())
}

/// For an event from a garbled row. The stray bytes may all be in columns that are not sent.
pub(super) fn mark(event: &mut Event) {
    if let Some(byte) = String::from_utf8_lossy(&event.data)
        .chars()
        .find_map(stray_byte)
    {
        event.defect = Some(format!(
            "the row has text that is not UTF-8 (the byte {byte:#x}). Correct the row, discard its \
             events, and run `commitpost snapshot` for the table"
        ));
    }
}

/// A garbled row's key, as a cursor stores it.
pub(super) fn key(text: &str) -> String {
    let mut escaped = String::from(ESCAPED);
    for character in text.chars() {
        let bytes =
            stray_byte(character).map_or_else(|| character.to_string().into(), |byte| vec![byte]);
        escaped.extend(bytes.iter().map(|byte| format!("\\{byte:03o}")));
    }
    escaped
}

/// A cursor's value as SQL.
pub(super) fn literal(value: &str) -> String {
    match value.strip_prefix(ESCAPED) {
        Some(escapes) if escapes.chars().all(|c| c == '\\' || c.is_ascii_digit()) => {
            format!("E'{escapes}'")
        }
        Some(_) | None => escape_literal(value),
    }
}
