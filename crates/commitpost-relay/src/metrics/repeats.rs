//! Notices that the same events are delivered again and again, whatever the cause.
//!
//! Only a sample is counted, so memory is fixed: the first event that each term delivers, which is
//! where a position that does not move starts again, and a few more each second.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::{Duration, Instant},
};

use commitpost_core::{Event, Outcome, engine::Batch};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Obstacle;

/// A crash or two repeats an event, and a broker can hold several copies of one. More is a loop.
const TERMS: u32 = 4;
const DELIVERIES: u32 = 10;

const SAMPLE_EVERY: Duration = Duration::from_millis(100);
const SAMPLES: usize = 1024;
const FIRSTS: usize = 16;

/// The least time without a repeat after which a loop counts as over.
const QUIET: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Repeats {
    counts: HashMap<u64, Count>,
    firsts: VecDeque<u64>,
    samples: VecDeque<u64>,
    /// None until the term has delivered something.
    sampled: Option<Instant>,
    term: u64,
}

struct Count {
    deliveries: u32,
    terms: u32,
    last_term: u64,
    last_time: Instant,
}

#[derive(Clone)]
pub(super) struct Repeating {
    id: String,
    deliveries: u32,
    until: Instant,
}

impl Repeats {
    pub fn begin_term(&mut self) {
        (self.term, self.sampled) = (self.term + 1, None);
    }

    /// An event of the batch that has now been delivered too often.
    pub fn record(
        &mut self,
        batch: &Batch,
        outcomes: &[Outcome],
        now: Instant,
    ) -> Option<Repeating> {
        let mut repeating = None;
        let answered = batch.events.iter().zip(outcomes);
        for (event, _) in answered.filter(|(_, outcome)| **outcome == Outcome::Durable) {
            let hash = hash(batch.sink, event);
            if self
                .sampled
                .is_none_or(|sampled| now > sampled + SAMPLE_EVERY)
            {
                self.sample(hash, now);
            }
            let Some(count) = self.counts.get_mut(&hash) else {
                continue;
            };
            count.deliveries = count.deliveries.saturating_add(1);
            count.terms += u32::from(count.last_term != self.term);
            if count.terms >= TERMS || count.deliveries >= DELIVERIES {
                repeating = Some(Repeating {
                    id: event.id.clone(),
                    deliveries: count.deliveries,
                    until: now + QUIET.max((now - count.last_time) * 2),
                });
            }
            (count.last_term, count.last_time) = (self.term, now);
        }
        repeating
    }

    fn sample(&mut self, hash: u64, now: Instant) {
        let (queue, limit) = match self.sampled.replace(now) {
            None => (&mut self.firsts, FIRSTS),
            Some(_) => (&mut self.samples, SAMPLES),
        };
        if let Entry::Vacant(place) = self.counts.entry(hash) {
            place.insert(Count {
                deliveries: 0,
                terms: 1,
                last_term: self.term,
                last_time: now,
            });
            queue.push_back(hash);
        }
        if queue.len() > limit
            && let Some(oldest) = queue.pop_front()
        {
            self.counts.remove(&oldest);
        }
    }
}

impl Repeating {
    pub fn obstacle(&self) -> Option<Obstacle> {
        (Instant::now() < self.until).then(|| Obstacle {
            summary: "the same events are going out again and again".to_owned(),
            cause: Some(format!(
                "event {:?} has been delivered {} times. Look in the relay's log for what makes it \
                 start over, and run `commitpost doctor`",
                self.id, self.deliveries
            )),
        })
    }
}

/// The payload tells apart the events of a table that uses its ids again.
fn hash(sink: usize, event: &Event) -> u64 {
    let subject = event.subject.as_deref().unwrap_or_default();
    let seed = xxh3_64_with_seed(&event.data, sink as u64);
    let parts = [&*event.id, &event.source, subject];
    parts
        .iter()
        .fold(seed, |seed, part| xxh3_64_with_seed(part.as_bytes(), seed))
}
