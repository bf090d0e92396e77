//! An event on its way to one sink, and the place that keeps it until that sink has it.

use std::sync::Arc;

use super::{ChunkId, Instant, RowId};
use crate::{Event, Key};

pub(super) struct QueuedEvent {
    pub key: Key,
    /// Lower goes first. It follows the order of reading.
    pub rank: u64,
    /// When it was read.
    pub since: Instant,
    /// The failures that were the event's own.
    pub attempts: u32,
    pub home: Home,
    pub event: Arc<Event>,
}

/// Where a new term would find the event. Of one key's events, those in a later variant are older.
#[derive(Clone, Copy)]
pub(super) enum Home {
    /// With its slot in the buffer.
    Source(usize),
    SinkSpool(InChunk),
    KeySpool(InChunk),
    Parked(RowId),
}

#[derive(Clone, Copy)]
pub(super) struct InChunk {
    pub chunk: ChunkId,
    pub index: usize,
}

impl QueuedEvent {
    /// Whether a new term would find it among other keys' events, where it can be in their way.
    pub fn is_in_main_stream(&self) -> bool {
        matches!(self.home, Home::Source(_) | Home::SinkSpool(_))
    }

    pub fn is_from_source(&self) -> bool {
        matches!(self.home, Home::Source(_))
    }

    pub fn claim(&self) -> HomeClaim {
        HomeClaim {
            key: self.key,
            home: self.home,
            weight: self.event.weight(),
        }
    }
}

/// An entry's hold on its home, which is given up once the event is delivered or stored elsewhere.
pub(super) struct HomeClaim {
    pub key: Key,
    pub home: Home,
    pub weight: usize,
}
