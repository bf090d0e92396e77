//! Looks for bytes that are nearly never there, such as those that JSON must escape.

/// Whether any byte passes the test. Blocks of a fixed size with no early exit let the compiler test
/// many bytes at once, and the last block overlaps the others so that none is left over.
#[inline]
pub fn has(text: &str, test: impl Fn(u8) -> bool) -> bool {
    let any = |bytes: &[u8]| bytes.iter().fold(false, |found, &byte| found | test(byte));
    let bytes = text.as_bytes();
    if let Some(last) = bytes.last_chunk::<16>() {
        let (blocks, _) = bytes.as_chunks::<16>();
        return any(last) || blocks.iter().any(|block| any(block));
    }
    match (bytes.first_chunk::<8>(), bytes.last_chunk::<8>()) {
        (Some(first), Some(last)) => any(first) | any(last),
        _ => any(bytes),
    }
}

#[inline]
pub fn needs_escapes(text: &str) -> bool {
    has(text, |byte| {
        (byte < b' ') | (byte == b'"') | (byte == b'\\')
    })
}

#[inline]
pub fn has_line_break(text: &str) -> bool {
    has(text, |byte| (byte == b'\n') | (byte == b'\r'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_found_at_any_place_in_any_length() {
        for length in 0..50 {
            assert!(!needs_escapes(&"a".repeat(length)));
            for before in 0..=length {
                let text = format!("{}\"{}", "a".repeat(before), "a".repeat(length - before));
                assert!(needs_escapes(&text), "{text}");
            }
        }
    }
}
