//! Ordering, batching, back-pressure, retries and parking, as a state machine with no I/O or clock.
//!
//! Each sink has a lane, and in it each key has a queue. A key is in at most one batch at a time,
//! a batch takes events only from the front of a queue, and an event leaves its queue only when it
//! is durable or parked: so first deliveries are in order (G3). A record is settled only when every
//! lane has let go of it in one of those two ways (G2). Events are shared and never changed (G4).
//! The source is asked for no more than the buffer has room for, and a held key's events go to the
//! state database instead of waiting here (G8).
//!
//! The caller carries out each [`Batch`] and [`Exchange`] and reports back. If it cannot, it drops
//! the engine and starts a new term, which reads again whatever was not settled.

mod buffer;
mod holds;
mod lane;
mod pacing;

use std::{collections::HashMap, sync::Arc, time::Duration};

use buffer::Buffer;
pub use holds::{Answer, Exchange, Letter, Page, PageEnd, Park, RowId};
use lane::{Lane, QueuedEvent, ReadFrom};

use crate::{Event, Fault, Fingerprint, Key, Limits, Outcome, Position, Record, Room};

/// Time since any fixed moment.
pub type Instant = Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnPoison {
    /// Park the event, and the later events of its key behind it.
    Hold,
    /// Park the event and go on with its key.
    Skip,
    Stop,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub on_poison: OnPoison,
    pub max_attempts: u32,
    pub backoff_min: Duration,
    pub backoff_max: Duration,
    pub buffer: Room,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            on_poison: OnPoison::Hold,
            max_attempts: 5,
            backoff_min: Duration::from_millis(100),
            backoff_max: Duration::from_secs(5),
            buffer: Room {
                events: 8192,
                bytes: 8 << 20,
            },
        }
    }
}

impl Policy {
    /// The wait after this many failures in a row.
    pub fn backoff(&self, failures: u32) -> Duration {
        let factor = 1 << failures.saturating_sub(1).min(20);
        self.backoff_min
            .saturating_mul(factor)
            .min(self.backoff_max)
    }
}

/// Events for one call of a sink.
#[derive(Debug)]
pub struct Batch {
    pub id: u64,
    pub sink: usize,
    pub events: Vec<Arc<Event>>,
}

pub struct Engine {
    lanes: Vec<Lane>,
    buffer: Buffer,
    /// The lane and the members of each batch in flight.
    batches: HashMap<u64, (usize, lane::Sent)>,
    /// The records in the exchange that is in flight.
    exchanging: Option<Vec<usize>>,
    /// Numbers events and batches alike.
    clock: u64,
}

impl Engine {
    pub fn new(policy: Policy, sinks: &[Limits]) -> Self {
        Self {
            lanes: sinks
                .iter()
                .map(|&limits| Lane::new(policy, limits))
                .collect(),
            buffer: Buffer::new(policy.buffer),
            batches: HashMap::new(),
            exchanging: None,
            clock: 0,
        }
    }

    /// At the start of a term: the key has parked events.
    pub fn hold(&mut self, sink: usize, key: Key) {
        self.lanes[sink].holds.divert(key);
    }

    /// The key's first parked event is no dead letter, or no longer: deliver what is parked.
    pub fn release(&mut self, sink: usize, key: Key) {
        self.lanes[sink].holds.request(key);
    }

    /// The operator discarded this event, so a second read of it is dropped.
    pub fn discard(&mut self, sink: usize, event: Fingerprint) {
        self.lanes[sink].holds.discarded.insert(event);
    }

    /// What the source may yield next, unless the buffer is too full for a read to be worthwhile.
    /// One large event that fails must not shut out those that could show the fault to be its own.
    pub fn room(&self) -> Option<Room> {
        self.buffer.room(0).or_else(|| {
            let is_failing = self.lanes.iter().any(|lane| lane.load().1);
            is_failing.then(|| self.buffer.room(self.buffer.oversized()))?
        })
    }

    /// Takes a record, for the sinks that `wants` it.
    pub fn accept(&mut self, record: Record, wants: impl Fn(usize, &Event) -> bool) {
        self.clock += 1;
        let key = Key::of(&record.event);
        let slot = self.buffer.insert(record.position, record.event.weight());
        for (sink, lane) in self.lanes.iter_mut().enumerate() {
            if wants(sink, &record.event) {
                self.buffer.retain(slot);
                let (origin, event) = (ReadFrom::Source(slot), record.event.clone());
                lane.accept(
                    QueuedEvent {
                        key,
                        rank: self.clock,
                        origin,
                        event,
                    },
                    &mut self.buffer,
                );
            }
        }
        self.buffer.release(slot);
    }

    /// The next batch that may be sent now.
    pub fn next_batch(&mut self, now: Instant) -> Option<Batch> {
        let mut lanes = self.lanes.iter_mut().enumerate();
        let (sink, (sent, events)) =
            lanes.find_map(|(sink, lane)| Some((sink, lane.next_batch(now)?)))?;
        self.clock += 1;
        self.batches.insert(self.clock, (sink, sent));
        Some(Batch {
            id: self.clock,
            sink,
            events,
        })
    }

    /// Takes a sink's answers to a batch. Fails under [`OnPoison::Stop`], or if too much is held.
    pub fn answered(
        &mut self,
        batch: u64,
        outcomes: &[Outcome],
        now: Instant,
    ) -> Result<(), Fault> {
        let (sink, sent) = self
            .batches
            .remove(&batch)
            .expect("each batch is answered once");
        self.lanes[sink].answered(batch, sent, outcomes, now, &mut self.buffer)
    }

    /// Work for the state database. There is one exchange at a time.
    pub fn next_exchange(&mut self) -> Option<Exchange> {
        if self.exchanging.is_some() {
            return None;
        }
        let (mut exchange, mut slots) = (Exchange::default(), Vec::new());
        for (sink, lane) in self.lanes.iter_mut().enumerate() {
            lane.holds.fill(sink, &mut exchange, &mut slots);
        }
        if exchange.is_empty() {
            return None;
        }
        self.exchanging = Some(slots);
        Some(exchange)
    }

    /// The exchange is durable.
    pub fn exchanged(&mut self, answer: Answer) {
        for slot in self.exchanging.take().expect("an exchange is in flight") {
            self.buffer.release(slot);
        }
        for (sink, event) in answer.discarded {
            self.discard(sink, event);
        }
        for (sink, key) in answer.unblocked {
            self.release(sink, key);
        }
        for page in answer.pages {
            self.lanes[page.sink].take_page(page, &mut self.buffer);
        }
        for lane in &mut self.lanes {
            lane.take_back(&mut self.buffer);
        }
    }

    /// The records that have been settled since the last call.
    pub fn take_settled(&mut self) -> Vec<Position> {
        std::mem::take(&mut self.buffer.settled)
    }

    /// When [`Engine::next_batch`] may have something even though nothing else happened.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        self.lanes
            .iter()
            .filter_map(|lane| lane.next_wake(now))
            .min()
    }

    /// Whether a sink has keys that wait for it, and whether some of them wait to be retried.
    pub fn load(&self, sink: usize) -> (bool, bool) {
        self.lanes[sink].load()
    }

    /// Whether nothing is left to send, park, release or settle.
    pub fn is_idle(&self) -> bool {
        self.buffer.is_empty() && self.exchanging.is_none() && self.lanes.iter().all(Lane::is_idle)
    }
}
