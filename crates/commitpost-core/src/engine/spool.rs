//! One sink's backlog on durable storage.
//!
//! There is one backlog for the whole sink, and one for each key that lags on its own. An event
//! passes the sink's, then its key's, then the parked events, and then reaches its queue. Each is
//! first in, first out, and takes every new event for as long as it has older ones that are unread.
//! So a key's events reach their queue in order, in a new term too, provided that none is written to
//! a backlog while an older one is kept only by something that a new term reads later. That holds
//! because a backlog starts with all such events, and an exchange writes everything that is pending
//! (G3). An event's former home lets go of it only after the exchange that stored it (G2).
//!
//! Exchanges run one at a time and write before they read. So when a read reaches the end, the events
//! that are still pending are all that is left, and they go on from memory.

use std::{
    collections::{BTreeMap, VecDeque},
    mem::take,
};

use super::{
    Chunk, ChunkId, ChunkProgress, Done, Instant, SpoolPage, SpoolRead, SpoolWork,
    queued::{Home, HomeClaim, InChunk, QueuedEvent},
};
use crate::{BUCKETS, Event, Key, Room};

/// The keys whose own backlogs one exchange reads.
const KEYS_PER_EXCHANGE: usize = 16;

/// Each key with a backlog of its own costs memory and reads, so their number has a limit.
const SPOOLED_KEYS: usize = 1024;

/// What a term knows of a sink's spool when it starts.
pub struct StoredSpool {
    /// The backlogs that have chunks: a key's, or the whole sink's.
    pub backlogs: Vec<Option<Key>>,
    pub bytes: u64,
    pub highest: ChunkId,
    pub bucket_of: fn(&Event) -> u8,
}

#[derive(Default)]
struct SpoolBacklog {
    /// Whether it has unread events, behind which new ones must go.
    diverts: bool,
    /// To be written.
    pending: Vec<QueuedEvent>,
    /// The chunks that have events in memory.
    open: BTreeMap<ChunkId, OpenChunk>,
    /// The weight of those events.
    loaded: usize,
}

struct OpenChunk {
    done: Done,
    left: u32,
    bytes: u64,
    /// Whether the database has yet to hear of `done`.
    changed: bool,
}

pub(super) struct Spool {
    /// None is the whole sink's.
    backlogs: BTreeMap<Option<Key>, SpoolBacklog>,
    /// The buffer's capacity in bytes, of which every budget here is a share.
    scale: usize,
    /// The weight of the events in memory that belong to keys' own backlogs.
    loaded_for_keys: usize,
    /// Keys whose events in memory are all gone.
    due: VecDeque<Key>,
    /// Keys that have pending events, or had when they were added.
    writing: Vec<Key>,
    finished: Vec<ChunkId>,
    /// Whether the database may have something of this spool.
    is_in_use: bool,
    pub bytes: u64,
    serial: i64,
    bucket_of: fn(&Event) -> u8,
}

impl Spool {
    pub fn new(buffer: Room) -> Self {
        Self {
            backlogs: BTreeMap::new(),
            scale: buffer.bytes,
            loaded_for_keys: 0,
            due: VecDeque::new(),
            writing: Vec::new(),
            finished: Vec::new(),
            is_in_use: false,
            bytes: 0,
            serial: 0,
            bucket_of: |_| 0,
        }
    }

    pub fn resume(&mut self, stored: StoredSpool) {
        self.bytes = stored.bytes;
        self.serial = stored.highest.0 / i64::from(BUCKETS);
        (self.bucket_of, self.is_in_use) = (stored.bucket_of, !stored.backlogs.is_empty());
        for key in stored.backlogs {
            self.backlogs.entry(key).or_default().diverts = true;
            self.due.extend(key);
        }
    }

    pub fn diverts(&self, key: Option<Key>) -> bool {
        let backlog = self.backlogs.get(&key);
        backlog.is_some_and(|backlog| backlog.diverts)
    }

    /// Puts an event behind a backlog's others.
    pub fn divert(&mut self, key: Option<Key>, entry: QueuedEvent) {
        let backlog = self.backlogs.entry(key).or_default();
        self.writing
            .extend(key.filter(|_| backlog.pending.is_empty()));
        backlog.pending.push(entry);
    }

    pub fn has_keys(&self) -> bool {
        let last = self.backlogs.last_key_value();
        last.is_some_and(|(key, _)| key.is_some())
    }

    pub fn has_room_for_a_key(&self) -> bool {
        self.backlogs.len() < SPOOLED_KEYS && self.loaded_for_keys < self.scale * 2
    }

    /// Whether reading the whole sink's backlog has to wait for deliveries.
    pub fn is_congested(&self) -> bool {
        let whole = self.backlogs.get(&None);
        whole.is_some_and(|whole| whole.diverts && whole.loaded >= self.scale / 2)
    }

    pub fn is_idle(&self) -> bool {
        !self.is_in_use
    }

    /// Adds events to a backlog. The first `kept` of them stay in memory, with it as their new home,
    /// and the caller drops the others. Their former homes go to `moved`.
    pub fn write<'a>(
        &mut self,
        (sink, key): (usize, Option<Key>),
        entries: impl IntoIterator<Item = &'a mut QueuedEvent>,
        kept: usize,
        work: &mut SpoolWork,
        moved: &mut Vec<HomeClaim>,
    ) {
        let backlog = self.backlogs.entry(key).or_default();
        if !backlog.diverts && backlog.loaded == 0 && kept == 0 {
            self.due.extend(key);
        }
        (backlog.diverts, self.is_in_use) = (true, true);
        // For each bucket, the place in `work` of the chunk that is being filled.
        let mut filling = BTreeMap::new();
        for (number, entry) in entries.into_iter().enumerate() {
            let (claim, bucket) = (entry.claim(), (self.bucket_of)(&entry.event));
            let weight = claim.weight;
            if entry.event.barrier {
                filling.clear();
            }
            let place = *filling.entry(bucket).or_insert_with(|| {
                self.serial += 1;
                work.chunks.push(Chunk {
                    id: ChunkId(self.serial * i64::from(BUCKETS) + i64::from(bucket)),
                    sink,
                    key,
                    bucket,
                    events: Vec::new(),
                    bytes: 0,
                });
                work.chunks.len() - 1
            });
            let chunk = &mut work.chunks[place];
            let home = InChunk {
                chunk: chunk.id,
                index: chunk.events.len(),
            };
            chunk.events.push(entry.event.clone());
            // A payload that is not in memory takes its room in the spool all the same.
            let stored = weight as u64 + entry.event.detached.as_ref().map_or(0, |it| it.size);
            chunk.bytes += stored;
            self.bytes += stored;
            if entry.event.barrier || chunk.bytes >= (self.scale / 32) as u64 {
                filling.remove(&bucket);
            }
            if number < kept {
                entry.home = key.map_or(Home::SinkSpool(home), |_| Home::KeySpool(home));
                backlog.loaded += weight;
                self.loaded_for_keys += key.map_or(0, |_| weight);
                backlog.open.entry(chunk.id).or_insert(OpenChunk {
                    done: Done::default(),
                    left: 0,
                    bytes: 0,
                    changed: false,
                });
            }
            if let Some(open) = backlog.open.get_mut(&chunk.id) {
                (open.left, open.bytes) = (open.left + 1, chunk.bytes);
            }
            moved.push(claim);
        }
    }

    /// Writes what is pending for keys, and with `whole` for the whole sink too.
    pub fn write_pending(
        &mut self,
        sink: usize,
        whole: bool,
        work: &mut SpoolWork,
        moved: &mut Vec<HomeClaim>,
    ) {
        let keys = take(&mut self.writing).into_iter().map(Some);
        for key in keys.chain(whole.then_some(None)) {
            let backlog = self.backlogs.get_mut(&key);
            let mut pending = backlog.map_or(Vec::new(), |backlog| take(&mut backlog.pending));
            if !pending.is_empty() {
                self.write((sink, key), &mut pending, 0, work, moved);
            }
        }
    }

    pub fn has_pending(&self) -> bool {
        let has_some = |backlog: &SpoolBacklog| !backlog.pending.is_empty();
        self.backlogs.values().any(has_some)
    }

    /// An event that came from a backlog is delivered, or is stored elsewhere.
    pub fn release(&mut self, key: Option<Key>, home: InChunk, weight: usize) {
        let backlog = self.backlogs.get_mut(&key).expect("it has an event out");
        let open = backlog.open.get_mut(&home.chunk).expect("so has the chunk");
        open.done.add(home.index);
        (open.left, open.changed) = (open.left - 1, true);
        if open.left == 0 {
            self.bytes = self.bytes.saturating_sub(open.bytes);
            backlog.open.remove(&home.chunk);
            self.finished.push(home.chunk);
        }
        backlog.loaded -= weight;
        self.loaded_for_keys -= key.map_or(0, |_| weight);
        match (backlog.loaded, backlog.diverts) {
            (0, true) => self.due.extend(key),
            (0, false) => drop(self.backlogs.remove(&key)),
            _ => {}
        }
    }

    /// Stores how far each chunk has got, so that a new term repeats little.
    pub fn record_progress(&mut self, sink: usize, work: &mut SpoolWork) {
        for backlog in self.backlogs.values_mut() {
            backlog.record_progress(sink, work);
        }
    }

    pub fn delete_finished(&mut self, sink: usize, work: &mut SpoolWork) {
        work.finished
            .extend(self.finished.drain(..).map(|id| (sink, id)));
        if self.is_in_use && self.backlogs.is_empty() {
            (self.is_in_use, self.bytes) = (false, 0);
            work.emptied.push(sink);
        }
    }

    /// The whole sink's chunks are read whole and ahead of need. A key gets only its share of memory,
    /// so it may read one chunk several times, each once the last part is done.
    pub fn ask_for_more(&mut self, sink: usize, work: &mut SpoolWork) {
        if self.diverts(None) && !self.is_congested() {
            work.reads.push(SpoolRead {
                sink,
                key: None,
                except: self.backlogs[&None].open.keys().copied().collect(),
                bytes: self.scale / 4,
            });
        }
        for _ in 0..KEYS_PER_EXCHANGE {
            let is_frugal = self.loaded_for_keys < self.scale * 2;
            let Some(key) = self.due.pop_front_if(|_| is_frugal) else {
                break;
            };
            let bytes = self.share();
            if let Some(backlog) = self.backlogs.get_mut(&Some(key)) {
                backlog.record_progress(sink, work);
                backlog.open.clear();
                work.reads.push(SpoolRead {
                    sink,
                    key: Some(key),
                    except: Vec::new(),
                    bytes,
                });
            }
        }
    }

    /// Returns the events that go on to the next stage, in order.
    pub fn take_page(
        &mut self,
        page: SpoolPage,
        clock: &mut u64,
        now: Instant,
    ) -> Vec<QueuedEvent> {
        let budget = page.key.map_or(usize::MAX, |_| self.share());
        let backlog = self.backlogs.get_mut(&page.key).expect("it asked");
        let (mut entries, mut taken, mut is_last) = (Vec::new(), 0, page.is_last);
        for chunk in page.chunks {
            let events = chunk.events.into_iter().enumerate();
            let events = Vec::from_iter(events.filter(|(index, _)| !chunk.done.has(*index)));
            let open = OpenChunk {
                done: chunk.done,
                left: events.len() as u32,
                bytes: chunk.bytes,
                changed: false,
            };
            backlog.open.insert(chunk.id, open);
            for (index, event) in events {
                if taken >= budget {
                    is_last = false;
                    break;
                }
                let home = InChunk {
                    chunk: chunk.id,
                    index,
                };
                taken += event.weight();
                *clock += 1;
                entries.push(QueuedEvent {
                    key: page.key.unwrap_or_else(|| Key::of(&event)),
                    rank: *clock,
                    since: now,
                    attempts: 0,
                    home: match page.key {
                        Some(_) => Home::KeySpool(home),
                        None => Home::SinkSpool(home),
                    },
                    event,
                });
            }
        }
        backlog.loaded += taken;
        self.loaded_for_keys += page.key.map_or(0, |_| taken);
        if is_last {
            backlog.diverts = false;
            entries.append(&mut backlog.pending);
        }
        match (backlog.loaded, is_last) {
            (0, true) => drop(self.backlogs.remove(&page.key)),
            (0, false) => self.due.extend(page.key),
            _ => {}
        }
        entries
    }

    /// What one key may read at a time.
    fn share(&self) -> usize {
        (self.scale / 2 / self.backlogs.len().max(2)).max(1)
    }
}

impl SpoolBacklog {
    fn record_progress(&mut self, sink: usize, work: &mut SpoolWork) {
        for (&id, open) in &mut self.open {
            if take(&mut open.changed) {
                work.progress.push(ChunkProgress {
                    sink,
                    id,
                    done: open.done.clone(),
                    left: open.left,
                });
            }
        }
    }
}
