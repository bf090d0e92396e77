//! Ordering, batching, back-pressure, retries and parking, as a state machine with no I/O or clock.
//!
//! Each sink has a lane, and in it each key has a queue. A key is in at most one batch at a time,
//! a batch takes events only from the front of a queue, and an event leaves its queue only when it
//! is durable or parked: so first deliveries are in order (G3). A record is settled only when every
//! lane has let go of it in one of those two ways (G2). Events are shared and never changed (G4).
//! The source is asked for no more than the buffer has room for, and the events of a held key, or
//! of a key or sink that lags, go to the state database instead of waiting here (G8, G10).
//!
//! The caller carries out each [`Batch`] and [`Exchange`] and reports back. If it cannot, it drops
//! the engine and starts a new term, which reads again whatever was not settled.

mod buffer;
mod exchange;
mod holds;
mod lane;
mod pacing;
mod queued;
mod spool;

use std::{collections::HashMap, sync::Arc, time::Duration};

use buffer::Buffer;
pub use exchange::{
    Answer, Chunk, ChunkId, ChunkProgress, Done, Exchange, Letter, Page, PageEnd, Park, Released,
    RowId, SpoolPage, SpoolRead, SpoolWork, StoredChunk,
};
pub use lane::LaggingKey;
use lane::{Draft, Lane, Surroundings};
use queued::{Home, HomeClaim, QueuedEvent};
pub use spool::StoredSpool;

use crate::{Event, Fault, Fingerprint, Key, Limits, Outcome, Position, Record, Room};

/// How often to look for keys and sinks that are in the way of others.
const REVIEW_EVERY: Duration = Duration::from_millis(100);

/// How often to store the progress within spooled chunks.
const RECORD_EVERY: Duration = Duration::from_secs(1);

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

/// What one sink may keep in the state database besides dead letters. By default, nothing.
#[derive(Clone, Debug, Default)]
pub struct Isolation {
    /// The waits between an event's attempts, in place of the policy's.
    pub retry: Vec<Duration>,
    pub stores_waits: bool,
    /// Whether the whole sink may fall behind the others. Single keys may in any case.
    pub spools: bool,
    pub max_spool: u64,
    /// Whether the source by itself reads past a key that has many events unsettled.
    pub source_passes_keys: bool,
    /// The source's [`crate::Source::window`].
    pub window: Option<usize>,
    /// A further wait before events that are only slow get spooled.
    pub patience: Duration,
    /// Whether the sink takes the rest of a batch about as quickly when it rejects some of it. A
    /// rejected event's next attempt then goes with new events, and takes no call from them.
    pub retries_with_others: bool,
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
    /// For each lane, the former homes of the events in the exchange that is in flight.
    exchanging: Option<Vec<Vec<HomeClaim>>>,
    review_at: Instant,
    record_at: Instant,
    is_closing: bool,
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
            review_at: Instant::ZERO,
            record_at: Instant::ZERO,
            is_closing: false,
            clock: 0,
        }
    }

    pub fn isolate(&mut self, sink: usize, isolation: Isolation) {
        self.lanes[sink].isolation = isolation;
    }

    /// At the start of a term, before a sink may spool.
    pub fn resume_spool(&mut self, sink: usize, stored: StoredSpool) {
        self.lanes[sink].spool.resume(stored);
    }

    /// The term is about to end: from now on, store what the next would otherwise repeat or forget.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    /// At the start of a term: the key has parked events, and the first may be a dead letter.
    pub fn hold(&mut self, sink: usize, key: Key, is_dead: bool) {
        self.lanes[sink].holds.divert(key, is_dead);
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
    pub fn accept(&mut self, record: Record, now: Instant, wants: impl Fn(usize, &Event) -> bool) {
        self.clock += 1;
        let key = Key::of(&record.event);
        let slot = self.buffer.insert(record.position, record.event.weight());
        for (sink, lane) in self.lanes.iter_mut().enumerate() {
            if wants(sink, &record.event) {
                self.buffer.retain(slot);
                let (home, event) = (Home::Source(slot), record.event.clone());
                lane.accept(
                    QueuedEvent {
                        key,
                        rank: self.clock,
                        since: now,
                        attempts: 0,
                        home,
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
    pub fn next_exchange(&mut self, now: Instant) -> Option<Exchange> {
        if self.exchanging.is_some() {
            return None;
        }
        let is_due = |time: &mut Instant, every| {
            let is_due = self.is_closing || now >= *time;
            *time = if is_due { now + every } else { *time };
            is_due
        };
        let reviews = is_due(&mut self.review_at, REVIEW_EVERY);
        let records = is_due(&mut self.record_at, RECORD_EVERY);
        let around = reviews.then(|| self.surroundings(now));
        let (mut exchange, mut all_moved) = (Exchange::default(), Vec::new());
        for (sink, lane) in self.lanes.iter_mut().enumerate() {
            let mut moved = Vec::new();
            let mut into = Draft {
                exchange: &mut exchange,
                moved: &mut moved,
            };
            if self.is_closing {
                lane.store_waits(now);
            }
            let around = around.as_ref().map(|around| around[sink]);
            lane.fill((sink, now), around, &mut into);
            if records {
                lane.spool.record_progress(sink, &mut exchange.spool);
            }
            if !self.is_closing {
                lane.spool.ask_for_more(sink, &mut exchange.spool);
            }
            all_moved.push(moved);
        }
        if exchange.is_empty() {
            return None;
        }
        self.exchanging = Some(all_moved);
        Some(exchange)
    }

    /// One for each lane.
    fn surroundings(&self, now: Instant) -> Vec<Surroundings> {
        let is_alone = self.lanes.len() == 1;
        let lag = |lane: &Lane| if is_alone { None } else { lane.lag(now) };
        let lags = Vec::from_iter(self.lanes.iter().map(lag));
        let around = |sink: usize| {
            let others = lags.iter().enumerate().filter(|&(other, _)| other != sink);
            let others_lag = others.filter_map(|(_, &lag)| lag).min();
            Surroundings {
                now,
                clock: self.clock,
                is_crowded: self.buffer.is_crowded(self.lanes[sink].window()),
                others_lag: others_lag.or(is_alone.then_some(Duration::ZERO)),
                is_closing: self.is_closing,
            }
        };
        (0..lags.len()).map(around).collect()
    }

    /// The exchange is durable.
    pub fn exchanged(&mut self, answer: Answer, now: Instant) {
        let all_moved = self.exchanging.take().expect("an exchange is in flight");
        for (lane, moved) in self.lanes.iter_mut().zip(all_moved) {
            for claim in moved {
                lane.let_go(&claim, &mut self.buffer);
            }
        }
        for (sink, event) in answer.discarded {
            self.discard(sink, event);
        }
        for (sink, key) in answer.unblocked {
            self.release(sink, key);
        }
        for page in answer.pages {
            self.lanes[page.sink].take_page(page, now, &mut self.buffer);
        }
        for lane in &mut self.lanes {
            lane.take_back(&mut self.buffer);
        }
        // After those that were taken back, which are older.
        for page in answer.spooled {
            self.lanes[page.sink].take_spooled(page, (&mut self.clock, now), &mut self.buffer);
        }
    }

    /// The records that have been settled since the last call.
    pub fn take_settled(&mut self) -> Vec<Position> {
        std::mem::take(&mut self.buffer.settled)
    }

    /// When there may be a batch or an exchange even though nothing else happened.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let is_busy = self.lanes.iter().any(|lane| lane.load().0);
        let review = Some(self.review_at).filter(|&at| is_busy && at > now);
        let wakes = self.lanes.iter().filter_map(|lane| lane.next_wake(now));
        wakes.chain(review).min()
    }

    /// Whether a sink's events are in the way of others, and its spool is full or not allowed.
    pub fn is_cramped(&self, sink: usize) -> bool {
        self.lanes[sink].is_cramped
    }

    /// Whether a sink has events in the spool.
    pub fn is_spooling(&self, sink: usize) -> bool {
        !self.lanes[sink].spool.is_idle()
    }

    /// Some of a sink's keys whose events have waited longest.
    pub fn lagging(&self, sink: usize, now: Instant, most: usize) -> Vec<LaggingKey> {
        self.lanes[sink].lagging(now, most)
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
