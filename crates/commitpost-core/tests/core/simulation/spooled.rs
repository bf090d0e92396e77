//! The spool, as the state database keeps it.

use std::{collections::BTreeMap, sync::Arc};

use commitpost_core::{
    Event, Key,
    engine::{Chunk, ChunkId, Done, SpoolPage, SpoolWork, StoredChunk, StoredSpool},
};
use fastrand::Rng;

#[derive(Default)]
pub struct Spool(BTreeMap<(usize, ChunkId), (Chunk, Done)>);

fn bucket_of(event: &Event) -> u8 {
    (Key::of(event).0 % 3) as u8
}

impl Spool {
    pub fn is_clear(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, sink: usize, event: &Arc<Event>) -> bool {
        self.of(sink).any(|(chunk, done)| {
            let mut events = chunk.events.iter().enumerate();
            events.any(|(index, other)| other.id == event.id && !done.has(index))
        })
    }

    pub fn bytes(&self, sink: usize) -> u64 {
        self.of(sink).map(|(chunk, _)| chunk.bytes).sum()
    }

    pub fn load(&self, sink: usize) -> StoredSpool {
        let mut backlogs = Vec::from_iter(self.of(sink).map(|(chunk, _)| chunk.key));
        backlogs.sort_unstable();
        backlogs.dedup();
        StoredSpool {
            backlogs,
            bytes: self.bytes(sink),
            highest: self
                .of(sink)
                .last()
                .map_or(ChunkId(0), |(chunk, _)| chunk.id),
            bucket_of,
        }
    }

    pub fn exchange(&mut self, work: SpoolWork, rng: &mut Rng) -> Vec<SpoolPage> {
        for chunk in work.chunks {
            let is_its = |event: &Arc<Event>| bucket_of(event) == chunk.bucket;
            assert!(chunk.events.iter().all(is_its));
            let place = (chunk.sink, chunk.id);
            assert!(self.0.insert(place, (chunk, Done::default())).is_none());
        }
        for progress in work.progress {
            let (chunk, done) = self.0.get_mut(&(progress.sink, progress.id)).unwrap();
            *done = progress.done;
            let left = (0..chunk.events.len()).filter(|&index| !done.has(index));
            assert_eq!(left.count(), progress.left as usize);
        }
        for place in work.finished {
            self.0.remove(&place).unwrap();
        }
        for sink in work.emptied {
            assert_eq!(self.of(sink).count(), 0, "chunks were forgotten");
        }
        let mut pages = Vec::new();
        for read in work.reads {
            let mut chunks = self
                .of(read.sink)
                .filter(|(chunk, _)| chunk.key == read.key && !read.except.contains(&chunk.id))
                .map(|(chunk, done)| StoredChunk {
                    id: chunk.id,
                    events: chunk.events.clone(),
                    bytes: chunk.bytes,
                    done: done.clone(),
                });
            pages.push(SpoolPage {
                sink: read.sink,
                key: read.key,
                chunks: chunks.by_ref().take(rng.usize(1..4)).collect(),
                is_last: chunks.next().is_none(),
            });
        }
        pages
    }

    fn of(&self, sink: usize) -> impl Iterator<Item = &(Chunk, Done)> {
        self.0.values().filter(move |(chunk, _)| chunk.sink == sink)
    }
}
