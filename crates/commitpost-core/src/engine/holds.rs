//! The keys of one lane that have parked events.
//!
//! While a key is held its new events are parked behind the dead letter. A release reads them back a
//! page at a time, and the next page only when the last is delivered. New events keep being parked
//! until a page reaches the end; those not yet written then rejoin the queue behind it. Exchanges
//! run one at a time and write before they read, so no event can slip between the two (G3).

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use super::lane::{QueuedEvent, ReadFrom};
use crate::{Event, Fingerprint, Key};

/// Keys whose pages one exchange reads.
const KEYS_PER_EXCHANGE: usize = 64;

/// No page is read while this much of earlier pages waits for the sink.
const RELEASED_BYTES: usize = 4 << 20;

/// A parked event's row in the state database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowId(pub i64);

/// Why an event became a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    pub error: String,
    pub attempts: u32,
    /// Whether the rest of its key waits behind it.
    pub holds: bool,
}

#[derive(Debug)]
pub struct Park {
    pub sink: usize,
    pub key: Key,
    pub event: Arc<Event>,
    /// None for an event that is only held.
    pub letter: Option<Letter>,
}

/// The state database does the first three in one transaction, and then the reading.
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
}

impl Exchange {
    pub fn is_empty(&self) -> bool {
        self.parks.is_empty()
            && self.failed.is_empty()
            && self.delivered.is_empty()
            && self.loads.is_empty()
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
}

/// A key's first parked events.
#[derive(Debug)]
pub struct Page {
    pub sink: usize,
    pub key: Key,
    pub rows: Vec<(RowId, Arc<Event>)>,
    pub end: PageEnd,
}

/// What follows a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageEnd {
    Nothing,
    More,
    DeadLetter,
}

#[derive(Default)]
struct Hold {
    /// Whether new events are parked. Not so once the last page is out, or for a skipped event.
    diverts: bool,
    release: Release,
    /// Released events in the key's queue.
    out: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Release {
    #[default]
    No,
    Wanted,
    Loading,
}

#[derive(Default)]
pub(super) struct Holds {
    keys: HashMap<Key, Hold>,
    /// Keys whose next page may be due.
    due: VecDeque<Key>,
    parks: Vec<(QueuedEvent, Option<Letter>)>,
    failed: Vec<(RowId, Letter)>,
    delivered: Vec<RowId>,
    released_bytes: usize,
    pub discarded: HashSet<Fingerprint>,
}

impl Holds {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn diverts(&self, key: Key) -> bool {
        self.keys.get(&key).is_some_and(|hold| hold.diverts)
    }

    /// Holds a key, and calls off any release: a page that is being read is out of date.
    pub fn divert(&mut self, key: Key) {
        let hold = self.keys.entry(key).or_default();
        (hold.diverts, hold.release) = (true, Release::No);
    }

    pub fn request(&mut self, key: Key) {
        let hold = self.keys.entry(key).or_default();
        if hold.release == Release::No {
            hold.release = Release::Wanted;
            self.review(key);
        }
    }

    /// Parks an event. One that came from a page has its row already.
    pub fn park(&mut self, entry: QueuedEvent, letter: Option<Letter>) {
        match entry.origin {
            ReadFrom::Source(_) => self.parks.push((entry, letter)),
            ReadFrom::Parked(row) => {
                self.failed.extend(letter.map(|letter| (row, letter)));
                self.count_back(&entry);
            }
        }
    }

    pub fn delivered(&mut self, row: RowId, entry: &QueuedEvent) {
        self.delivered.push(row);
        self.count_back(entry);
    }

    pub fn fill(&mut self, sink: usize, exchange: &mut Exchange, slots: &mut Vec<usize>) {
        for (
            QueuedEvent {
                key, origin, event, ..
            },
            letter,
        ) in self.parks.drain(..)
        {
            if let ReadFrom::Source(slot) = origin {
                slots.push(slot);
            }
            exchange.parks.push(Park {
                sink,
                key,
                event,
                letter,
            });
        }
        exchange.failed.append(&mut self.failed);
        exchange.delivered.append(&mut self.delivered);
        while self.released_bytes < RELEASED_BYTES
            && exchange.loads.len() < KEYS_PER_EXCHANGE
            && let Some(key) = self.due.pop_front()
        {
            if let Some(hold) = self.keys.get_mut(&key)
                && (hold.release, hold.out) == (Release::Wanted, 0)
            {
                hold.release = Release::Loading;
                exchange.loads.push((sink, key));
            }
        }
    }

    /// Whether the page is still wanted. If so, its events must join the key's queue.
    pub fn take_page(&mut self, page: &Page) -> bool {
        let hold = self.keys.get_mut(&page.key);
        let Some(hold) = hold.filter(|hold| hold.release == Release::Loading) else {
            return false;
        };
        hold.out += page.rows.len();
        hold.diverts &= page.end != PageEnd::Nothing;
        hold.release = if page.end == PageEnd::More {
            Release::Wanted
        } else {
            Release::No
        };
        self.released_bytes += page
            .rows
            .iter()
            .map(|(_, event)| event.weight())
            .sum::<usize>();
        self.review(page.key);
        true
    }

    /// The events that were about to be parked on keys which are free again.
    pub fn take_back(&mut self) -> Vec<QueuedEvent> {
        let keys = &self.keys;
        let free = |(entry, letter): &mut (QueuedEvent, Option<Letter>)| {
            letter.is_none() && !keys.get(&entry.key).is_some_and(|hold| hold.diverts)
        };
        self.parks
            .extract_if(.., free)
            .map(|(entry, _)| entry)
            .collect()
    }

    pub fn is_idle(&self) -> bool {
        self.due.is_empty()
            && self.parks.is_empty()
            && self.failed.is_empty()
            && self.delivered.is_empty()
    }

    fn count_back(&mut self, entry: &QueuedEvent) {
        self.released_bytes -= entry.event.weight();
        if let Some(hold) = self.keys.get_mut(&entry.key) {
            hold.out -= 1;
        }
        self.review(entry.key);
    }

    /// Once none of a key's released events is left: asks for more, or forgets a key that is free.
    fn review(&mut self, key: Key) {
        match self.keys.get(&key) {
            Some(Hold {
                out: 0,
                release: Release::Wanted,
                ..
            }) => self.due.push_back(key),
            Some(Hold {
                out: 0,
                release: Release::No,
                diverts: false,
            }) => drop(self.keys.remove(&key)),
            _ => {}
        }
    }
}
