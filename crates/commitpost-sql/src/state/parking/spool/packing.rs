//! The stored form of a chunk: one zstd frame, which holds for each event the length of its stored
//! form, in eight bytes with the lowest first, and then that form.

use std::sync::Arc;

use commitpost_core::Event;

pub(super) fn pack(events: &[Arc<Event>]) -> Vec<u8> {
    let mut plain = Vec::new();
    for event in events {
        let stored = event.to_stored();
        plain.extend((stored.len() as u64).to_le_bytes());
        plain.extend(stored);
    }
    let mut packed = vec![0; zstd_safe::compress_bound(plain.len())];
    let size = zstd_safe::compress(&mut packed[..], &plain, 1).expect("the bound is room enough");
    packed.truncate(size);
    packed.shrink_to_fit();
    packed
}

/// None if it is damaged.
pub(super) fn unpack(packed: &[u8]) -> Option<Vec<Arc<Event>>> {
    let size = zstd_safe::get_frame_content_size(packed).ok()??;
    let mut plain = vec![0; u32::try_from(size).ok()? as usize];
    zstd_safe::decompress(&mut plain[..], packed).ok()?;
    let (mut rest, mut events) = (&plain[..], Vec::new());
    while !rest.is_empty() {
        let (length, after) = rest.split_first_chunk()?;
        let stored;
        (stored, rest) = after.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        events.push(Arc::new(Event::from_stored(stored).ok()?));
    }
    Some(events)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_comes_back_whole_or_not_at_all() {
        let event = |data: &[u8]| {
            let mut event = Event::new("1", "test", "Changed");
            event.data = data.to_vec();
            Arc::new(event)
        };
        let events = [event(b""), event(b"\n\0\xff"), event(&[7; 70_000])];
        let packed = pack(&events);
        assert_eq!(unpack(&packed).unwrap(), events);
        assert_eq!(unpack(&packed[..packed.len() - 1]), None);
        assert_eq!(unpack(&[]), None);
    }
}
