//! One sink's queues.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque, hash_map},
    sync::Arc,
};

use super::{
    Instant, OnPoison, Policy,
    buffer::Buffer,
    holds::{Holds, Letter, Page, RowId},
    pacing::Pacing,
};
use crate::{Event, Fault, Fingerprint, Key, Limits, Order, Outcome};

const BATCH_BYTES: usize = 1 << 20;

/// Each held key costs memory, so their number has a limit.
const HELD_KEYS: usize = 100_000;

pub(super) struct QueuedEvent {
    pub key: Key,
    /// Lower goes first. It follows the source's order.
    pub rank: u64,
    pub origin: ReadFrom,
    pub event: Arc<Event>,
}

#[derive(Clone, Copy)]
pub(super) enum ReadFrom {
    /// A slot of the buffer.
    Source(usize),
    Parked(RowId),
}

/// Never empty. Its key is in exactly one of `fresh`, `waiting`, `retries` and the batches in flight.
#[derive(Default)]
struct KeyQueue {
    entries: VecDeque<QueuedEvent>,
    /// How many of the first entries are in a batch and not yet answered.
    sent: usize,
    /// Of the first entry.
    trouble: Failures,
}

#[derive(Clone, Copy, Default)]
struct Failures {
    failures: u32,
    /// The failures that were the event's own.
    attempts: u32,
    /// The batch in which it first came under suspicion. From then on it is sent alone.
    suspected: Option<u64>,
}

/// What a lane remembers of a batch.
pub(super) struct Sent {
    keys: Vec<Key>,
    retry: bool,
}

type MinHeap<T> = BinaryHeap<Reverse<T>>;

pub(super) struct Lane {
    policy: Policy,
    limits: Limits,
    queues: HashMap<Key, KeyQueue>,
    /// Keys whose first event has not failed, by its rank.
    fresh: MinHeap<(u64, Key)>,
    /// Keys in back-off, by its end.
    waiting: MinHeap<(Instant, Key)>,
    /// Keys past their back-off, by failures and then suspicion, so that they take turns.
    retries: MinHeap<(u32, bool, u64, Key)>,
    /// A barrier and all that came after it.
    behind_barrier: VecDeque<QueuedEvent>,
    barrier_is_out: bool,
    in_flight: usize,
    retries_in_flight: usize,
    pacing: Pacing,
    pub holds: Holds,
}

impl Lane {
    pub fn new(policy: Policy, limits: Limits) -> Self {
        Self {
            policy,
            limits,
            queues: HashMap::new(),
            fresh: MinHeap::new(),
            waiting: MinHeap::new(),
            retries: MinHeap::new(),
            behind_barrier: VecDeque::new(),
            barrier_is_out: false,
            in_flight: 0,
            retries_in_flight: 0,
            pacing: Pacing::default(),
            holds: Holds::default(),
        }
    }

    pub fn accept(&mut self, entry: QueuedEvent, buffer: &mut Buffer) {
        if entry.event.barrier || self.barrier_is_out || !self.behind_barrier.is_empty() {
            self.behind_barrier.push_back(entry);
            self.pass_barriers(buffer);
        } else {
            self.admit(entry, buffer);
        }
    }

    pub fn take_page(&mut self, page: Page, buffer: &mut Buffer) {
        if self.holds.take_page(&page) {
            for (row, event) in page.rows {
                self.enqueue(QueuedEvent {
                    key: page.key,
                    rank: 0,
                    origin: ReadFrom::Parked(row),
                    event,
                });
            }
        }
        self.pass_barriers(buffer);
    }

    pub fn take_back(&mut self, buffer: &mut Buffer) {
        for entry in self.holds.take_back() {
            self.admit(entry, buffer);
        }
    }

    pub fn next_batch(&mut self, now: Instant) -> Option<(Sent, Vec<Arc<Event>>)> {
        while let Some(&Reverse((due, key))) = self.waiting.peek()
            && due <= now
        {
            self.waiting.pop();
            let KeyQueue {
                entries, trouble, ..
            } = &self.queues[&key];
            self.retries.push(Reverse((
                trouble.failures,
                trouble.suspected.is_some(),
                entries[0].rank,
                key,
            )));
        }
        if self.in_flight >= self.limits.concurrency || now < self.pacing.asked_until {
            return None;
        }
        // Retries that hang must leave room for other keys.
        let retry = !self.retries.is_empty()
            && now >= self.pacing.retry_at
            && self.retries_in_flight < self.limits.concurrency.div_ceil(2);
        if !retry && (self.fresh.is_empty() || now < self.pacing.fresh_at) {
            return None;
        }
        let (keys, events) = self.gather(retry);
        self.in_flight += 1;
        self.retries_in_flight += usize::from(retry);
        Some((Sent { keys, retry }, events))
    }

    pub fn answered(
        &mut self,
        batch: u64,
        sent: Sent,
        outcomes: &[Outcome],
        now: Instant,
        buffer: &mut Buffer,
    ) -> Result<(), Fault> {
        assert_eq!(
            outcomes.len(),
            sent.keys.len(),
            "a sink answers every event"
        );
        self.in_flight -= 1;
        self.retries_in_flight -= usize::from(sent.retry);
        self.pacing
            .observe(batch, sent.retry, outcomes, now, &self.policy);
        for (key, outcome) in sent.keys.into_iter().zip(outcomes) {
            // After one failure the key's other answers in this batch do not count.
            let Some(queue) = self.queues.get_mut(&key).filter(|queue| queue.sent > 0) else {
                continue;
            };
            queue.sent = if matches!(outcome, Outcome::Durable | Outcome::Filtered) {
                queue.sent - 1
            } else {
                0
            };
            let trouble = &mut queue.trouble;
            let blame = match outcome {
                Outcome::Durable | Outcome::Filtered => {
                    let entry = self.advance(key);
                    match entry.origin {
                        ReadFrom::Source(slot) => buffer.release(slot),
                        ReadFrom::Parked(row) => self.holds.delivered(row, &entry),
                    }
                    continue;
                }
                Outcome::NotTried if trouble.failures == 0 => {
                    self.fresh.push(Reverse((queue.entries[0].rank, key)));
                    continue;
                }
                Outcome::NotTried | Outcome::Unavailable { .. } => None,
                Outcome::Unclear(error) => self
                    .pacing
                    .blames(*trouble.suspected.get_or_insert(batch))
                    .then_some(error),
                Outcome::Rejected(error) => {
                    trouble.suspected.get_or_insert(batch);
                    Some(error)
                }
            };
            trouble.failures = trouble.failures.saturating_add(1);
            trouble.attempts += u32::from(blame.is_some());
            let Failures {
                failures, attempts, ..
            } = *trouble;
            match blame.filter(|_| attempts >= self.policy.max_attempts) {
                Some(error) => self.poison(key, error, attempts)?,
                None => self
                    .waiting
                    .push(Reverse((now + self.policy.backoff(failures), key))),
            }
        }
        self.pass_barriers(buffer);
        Ok(())
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let after = |gate: Instant| gate.max(self.pacing.asked_until);
        let times = [
            self.waiting.peek().map(|&Reverse((due, _))| due),
            self.retries.peek().map(|_| after(self.pacing.retry_at)),
            self.fresh.peek().map(|_| after(self.pacing.fresh_at)),
        ];
        times.into_iter().flatten().filter(|&time| time > now).min()
    }

    pub fn load(&self) -> (bool, bool) {
        let retrying = self.waiting.len() + self.retries.len() + self.retries_in_flight;
        (!self.queues.is_empty(), retrying > 0)
    }

    pub fn is_idle(&self) -> bool {
        self.queues.is_empty() && self.holds.is_idle()
    }

    fn admit(&mut self, entry: QueuedEvent, buffer: &mut Buffer) {
        let discarded = &self.holds.discarded;
        if let ReadFrom::Source(slot) = entry.origin
            && !discarded.is_empty()
            && discarded.contains(&Fingerprint::of(&entry.event))
        {
            buffer.release(slot);
        } else if self.holds.diverts(entry.key) {
            self.holds.park(entry, None);
        } else {
            self.enqueue(entry);
        }
    }

    fn enqueue(&mut self, entry: QueuedEvent) {
        let queue = self.queues.entry(entry.key).or_insert_with(|| {
            self.fresh.push(Reverse((entry.rank, entry.key)));
            // Most keys have only one event here at a time.
            let entries = VecDeque::with_capacity(1);
            KeyQueue {
                entries,
                ..KeyQueue::default()
            }
        });
        queue.entries.push_back(entry);
    }

    /// A barrier goes out alone, once the queues are empty.
    fn pass_barriers(&mut self, buffer: &mut Buffer) {
        while let Some(next) = self.behind_barrier.front()
            && (self.queues.is_empty() || !(next.event.barrier || self.barrier_is_out))
        {
            self.barrier_is_out = next.event.barrier;
            let entry = self.behind_barrier.pop_front().expect("just seen");
            self.admit(entry, buffer);
        }
        self.barrier_is_out &= !self.queues.is_empty();
    }

    /// Takes events from the fronts of queues, in the source's order as far as the sink allows.
    fn gather(&mut self, retry: bool) -> (Vec<Key>, Vec<Arc<Event>>) {
        let (mut keys, mut events, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut continued = MinHeap::new();
        while events.len() < self.limits.batch.max(1) && bytes < BATCH_BYTES {
            let next = match retry {
                true => self
                    .retries
                    .peek()
                    .and_then(|&Reverse((_, suspect, rank, key))| {
                        (!suspect || events.is_empty()).then_some((rank, key))
                    }),
                false => self.fresh.peek().map(|next| next.0),
            };
            let key = match (next, continued.peek()) {
                (Some(next), other) if other.is_none_or(|&Reverse(other)| next < other) => {
                    if retry {
                        self.retries.pop();
                    } else {
                        self.fresh.pop();
                    }
                    next.1
                }
                _ => match continued.pop() {
                    Some(Reverse((_, key))) => key,
                    None => break,
                },
            };
            let queue = self
                .queues
                .get_mut(&key)
                .expect("a scheduled key has a queue");
            let event = &queue.entries[queue.sent].event;
            bytes += event.data.len();
            keys.push(key);
            events.push(event.clone());
            queue.sent += 1;
            if queue.trouble.suspected.is_some() {
                break;
            }
            if let (Order::Prefix, Some(next)) = (self.limits.order, queue.entries.get(queue.sent))
            {
                continued.push(Reverse((next.rank, key)));
            }
        }
        (keys, events)
    }

    /// Takes the key's first event off its queue, and schedules what is left.
    fn advance(&mut self, key: Key) -> QueuedEvent {
        let hash_map::Entry::Occupied(mut place) = self.queues.entry(key) else {
            unreachable!("an answered key has a queue");
        };
        let queue = place.get_mut();
        let entry = queue.entries.pop_front().expect("a queue is never empty");
        queue.trouble = Failures::default();
        match queue.entries.front() {
            None => drop(place.remove()),
            Some(next) if queue.sent == 0 => self.fresh.push(Reverse((next.rank, key))),
            Some(_) => {}
        }
        entry
    }

    fn poison(&mut self, key: Key, error: &str, attempts: u32) -> Result<(), Fault> {
        let letter = |holds| {
            Some(Letter {
                error: error.to_owned(),
                attempts,
                holds,
            })
        };
        match self.policy.on_poison {
            OnPoison::Stop => {
                let id = &self.queues[&key].entries[0].event.id;
                return Err(Fault::fatal(format!(
                    "event {id:?} failed {} and on_poison is \"stop\": {error}. Fix the cause and \
                     start again, or set on_poison = \"hold\" to park it",
                    crate::counted(attempts, "time")
                )));
            }
            OnPoison::Skip => {
                let entry = self.advance(key);
                self.holds.park(entry, letter(false));
            }
            OnPoison::Hold if self.holds.len() >= HELD_KEYS && !self.holds.diverts(key) => {
                return Err(Fault::fatal(format!(
                    "{HELD_KEYS} keys are held, which is the limit; the last error was: {error}. Fix \
                     the cause, run `commitpost dead retry --all`, and start again"
                )));
            }
            OnPoison::Hold => {
                self.holds.divert(key);
                let mut letter = letter(true);
                for entry in self
                    .queues
                    .remove(&key)
                    .expect("an answered key has a queue")
                    .entries
                {
                    self.holds.park(entry, letter.take());
                }
            }
        }
        Ok(())
    }
}
