//! The records that some lane still needs, counted in events and bytes.

use crate::{Position, Room};

pub(super) struct Buffer {
    capacity: Room,
    slots: Vec<BufferSlot>,
    free: Vec<usize>,
    bytes: usize,
    pub settled: Vec<Position>,
}

struct BufferSlot {
    position: Position,
    bytes: usize,
    users: u32,
}

impl Buffer {
    pub fn new(capacity: Room) -> Self {
        Self {
            capacity,
            slots: Vec::new(),
            free: Vec::new(),
            bytes: 0,
            settled: Vec::new(),
        }
    }

    /// Adds a record with one user.
    pub fn insert(&mut self, position: Position, bytes: usize) -> usize {
        self.bytes += bytes;
        let slot = BufferSlot {
            position,
            bytes,
            users: 1,
        };
        if let Some(index) = self.free.pop() {
            self.slots[index] = slot;
            return index;
        }
        self.slots.push(slot);
        self.slots.len() - 1
    }

    pub fn retain(&mut self, index: usize) {
        self.slots[index].users += 1;
    }

    pub fn release(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.users -= 1;
        if slot.users == 0 {
            self.bytes -= slot.bytes;
            self.settled.push(slot.position);
            self.free.push(index);
        }
    }

    /// Settled records count until they are taken, so a source that is slow to settle slows reading.
    /// `spare` bytes do not count.
    pub fn room(&self, spare: usize) -> Option<Room> {
        let used = self.slots.len() - self.free.len() + self.settled.len();
        let events = self.capacity.events.saturating_sub(used);
        let bytes = self.capacity.bytes.saturating_sub(self.bytes - spare);
        (events > self.capacity.events / 8 && bytes > self.capacity.bytes / 8)
            .then_some(Room { events, bytes })
    }

    /// Whether reading has to wait, or soon will, if the source yields at most `window` at a time.
    pub fn is_crowded(&self, window: usize) -> bool {
        self.room(0).is_none_or(|room| {
            (self.capacity.events - room.events) * 4 >= window * 3
                || room.bytes <= self.capacity.bytes / 4
        })
    }

    /// The size of a record that leaves no room even when it is alone, or 0.
    pub fn oversized(&self) -> usize {
        let limit = self.capacity.bytes - self.capacity.bytes / 8;
        let used = self.slots.iter().filter(|slot| slot.users > 0);
        let largest = used.map(|slot| slot.bytes).max();
        largest.filter(|&bytes| bytes >= limit).unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.slots.len() == self.free.len() && self.settled.is_empty()
    }
}
