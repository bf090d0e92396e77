//! The keys of one lane that have parked events.
//!
//! While a key is held its new events are parked behind the dead letter. A release reads them back a
//! page at a time, and the next page only when the last is delivered. New events keep being parked
//! until a page reaches the end; those not yet written then rejoin the queue behind it. Exchanges
//! run one at a time and write before they read, so no event can slip between the two (G3).

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::{
    Exchange, Letter, Page, PageEnd, Park, RowId,
    queued::{Home, HomeClaim, QueuedEvent},
};
use crate::{Fingerprint, Key};

/// Keys whose pages one exchange reads.
const KEYS_PER_EXCHANGE: usize = 64;

/// No page is read while this much of earlier pages waits for the sink.
const RELEASED_BYTES: usize = 4 << 20;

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
    /// The keys whose parked events will be sent with no operator's help.
    unfinished: HashSet<Key>,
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

    /// Whether only dead letters hold keys.
    pub fn are_all_dead(&self) -> bool {
        self.unfinished.is_empty()
    }

    pub fn knows(&self, key: Key) -> bool {
        self.keys.contains_key(&key)
    }

    pub fn diverts(&self, key: Key) -> bool {
        self.keys.get(&key).is_some_and(|hold| hold.diverts)
    }

    /// Holds a key, and calls off any release: a page that is being read is out of date.
    pub fn divert(&mut self, key: Key, is_dead: bool) {
        match is_dead {
            true => self.unfinished.remove(&key),
            false => self.unfinished.insert(key),
        };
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
        match entry.home {
            Home::Parked(row) => {
                self.failed.extend(letter.map(|letter| (row, letter)));
                self.count_back(&entry.claim());
            }
            Home::Source(_) | Home::SinkSpool(_) | Home::KeySpool(_) => {
                self.parks.push((entry, letter));
            }
        }
    }

    pub fn delivered(&mut self, row: RowId, claim: &HomeClaim) {
        self.delivered.push(row);
        self.count_back(claim);
    }

    /// Takes back the events that were about to be held, for each key that has more than `least`.
    pub fn take_bursts(
        &mut self,
        least: usize,
        is_wanted: impl Fn(Key) -> bool,
    ) -> BTreeMap<Key, Vec<QueuedEvent>> {
        let mut bursts = BTreeMap::<Key, Vec<QueuedEvent>>::new();
        if self.parks.len() <= least {
            return bursts;
        }
        // Only the events after a key's last letter count: they must not overtake it.
        let mut tails = HashMap::<Key, (usize, usize)>::new();
        for (place, (entry, letter)) in self.parks.iter().enumerate() {
            let (start, count) = tails.entry(entry.key).or_default();
            (*start, *count) =
                match letter.is_none() && entry.is_in_main_stream() && !entry.event.barrier {
                    true => (*start, *count + 1),
                    false => (place + 1, 0),
                };
        }
        tails.retain(|&key, &mut (_, count)| count > least && is_wanted(key));
        for (place, (entry, letter)) in std::mem::take(&mut self.parks).into_iter().enumerate() {
            match tails.get(&entry.key) {
                Some(&(start, _)) if place >= start => {
                    bursts.entry(entry.key).or_default().push(entry);
                }
                Some(_) | None => self.parks.push((entry, letter)),
            }
        }
        bursts
    }

    pub fn fill(&mut self, sink: usize, exchange: &mut Exchange, moved: &mut Vec<HomeClaim>) {
        for (entry, letter) in self.parks.drain(..) {
            moved.push(entry.claim());
            exchange.parks.push(Park {
                sink,
                key: entry.key,
                event: entry.event,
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
            .map(|row| row.event.weight())
            .sum::<usize>();
        if page.end == PageEnd::DeadLetter {
            self.unfinished.remove(&page.key);
        }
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

    fn count_back(&mut self, claim: &HomeClaim) {
        self.released_bytes -= claim.weight;
        if let Some(hold) = self.keys.get_mut(&claim.key) {
            hold.out -= 1;
        }
        self.review(claim.key);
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
            }) => {
                self.keys.remove(&key);
                self.unfinished.remove(&key);
            }
            _ => {}
        }
    }
}
