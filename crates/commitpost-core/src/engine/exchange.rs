//! What the engine asks of the state database, and what it gets back.

use std::{sync::Arc, time::Duration};

use crate::{Event, Fingerprint, Key};

/// The state database does all the writing in one transaction, and then the reading.
#[derive(Debug, Default)]
pub struct Exchange {
    /// To add, in this order. An event that is there already stays as it is.
    pub parks: Vec<Park>,
    /// Released events that failed again.
    pub failed: Vec<(RowId, Letter)>,
    /// Released events to delete.
    pub delivered: Vec<RowId>,
    /// Keys to read a page of, each with its sink.
    pub loads: Vec<(usize, Key)>,
    pub spool: SpoolWork,
}

impl Exchange {
    pub fn is_empty(&self) -> bool {
        self.parks.is_empty()
            && self.failed.is_empty()
            && self.delivered.is_empty()
            && self.loads.is_empty()
            && self.spool.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct Answer {
    /// One for each load.
    pub pages: Vec<Page>,
    /// Keys that events were parked on although they have no dead letter to wait for.
    pub unblocked: Vec<(usize, Key)>,
    /// Discarded events that the pages passed over.
    pub discarded: Vec<(usize, Fingerprint)>,
    /// One for each of [`SpoolWork::reads`].
    pub spooled: Vec<SpoolPage>,
}

/// A parked event's row in the state database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowId(pub i64);

/// Why an event was parked at the head of its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    pub error: String,
    /// All that it has had, in earlier terms too.
    pub attempts: u32,
    /// Whether the rest of its key waits behind it.
    pub holds: bool,
    /// The wait before its next attempt. None makes it a dead letter.
    pub retry_after: Option<Duration>,
}

#[derive(Debug)]
pub struct Park {
    pub sink: usize,
    pub key: Key,
    pub event: Arc<Event>,
    /// None for an event that is only held.
    pub letter: Option<Letter>,
}

/// A key's first parked events.
#[derive(Debug)]
pub struct Page {
    pub sink: usize,
    pub key: Key,
    pub rows: Vec<Released>,
    pub end: PageEnd,
}

#[derive(Debug)]
pub struct Released {
    pub row: RowId,
    pub attempts: u32,
    pub event: Arc<Event>,
}

/// What follows a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageEnd {
    Nothing,
    More,
    /// An event that waits for its next attempt.
    Waiting,
    DeadLetter,
}

#[derive(Debug, Default)]
pub struct SpoolWork {
    /// To add, in this order.
    pub chunks: Vec<Chunk>,
    pub progress: Vec<ChunkProgress>,
    /// Chunks to delete.
    pub finished: Vec<(usize, ChunkId)>,
    pub reads: Vec<SpoolRead>,
    /// The sinks for which this relay has nothing left in the spool.
    pub emptied: Vec<usize>,
}

impl SpoolWork {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
            && self.progress.is_empty()
            && self.finished.is_empty()
            && self.reads.is_empty()
            && self.emptied.is_empty()
    }
}

/// Names a chunk of one sink, and orders those of one bucket. It is a multiple of the number of buckets,
/// plus its bucket, so relays that share a source never choose the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChunkId(pub i64);

/// Events of one bucket that are spooled together.
#[derive(Debug)]
pub struct Chunk {
    pub id: ChunkId,
    pub sink: usize,
    /// The key whose own backlog it belongs to. None for the whole sink's.
    pub key: Option<Key>,
    pub bucket: u8,
    pub events: Vec<Arc<Event>>,
    /// The sum of their weights.
    pub bytes: u64,
}

/// The events of a chunk that are delivered, or are stored elsewhere. One bit each, lowest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Done(pub Vec<u8>);

impl Done {
    pub fn has(&self, index: usize) -> bool {
        let byte = self.0.get(index / 8);
        byte.is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }

    pub fn add(&mut self, index: usize) {
        self.0.resize(self.0.len().max(index / 8 + 1), 0);
        self.0[index / 8] |= 1 << (index % 8);
    }
}

#[derive(Debug)]
pub struct ChunkProgress {
    pub sink: usize,
    pub id: ChunkId,
    pub done: Done,
    pub left: u32,
}

/// Asks for the oldest chunks of one backlog, in this relay's buckets.
#[derive(Debug)]
pub struct SpoolRead {
    pub sink: usize,
    pub key: Option<Key>,
    /// Those that the engine has already, in order.
    pub except: Vec<ChunkId>,
    /// The chunk that reaches this many bytes is the last to be read.
    pub bytes: usize,
}

#[derive(Debug)]
pub struct SpoolPage {
    pub sink: usize,
    pub key: Option<Key>,
    pub chunks: Vec<StoredChunk>,
    /// Whether no chunk follows.
    pub is_last: bool,
}

#[derive(Debug)]
pub struct StoredChunk {
    pub id: ChunkId,
    /// All that it was written with.
    pub events: Vec<Arc<Event>>,
    pub bytes: u64,
    pub done: Done,
}
