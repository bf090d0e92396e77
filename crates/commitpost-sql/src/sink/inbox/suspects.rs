//! What a database sink remembers of its failures. It decides only how a batch is tried, so it
//! may be forgotten at any time.

use std::collections::HashMap;

use commitpost_core::Key;

/// Twice what a pipeline's buffer holds. A dead letter's key stays until this many are forgotten.
const MOST_KEYS: usize = 16_384;

/// Where an event has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Suspicion {
    Trial,
    /// In a trial that checked deferred constraints.
    StrictTrial,
    /// In a transaction of its own, and a trial does not show it.
    Transaction,
}

#[derive(Default)]
pub(super) struct Suspects {
    /// The keys whose next event has failed.
    keys: HashMap<Key, Suspicion>,
    /// Whether the next batch is likely to have a failure too.
    pub expects_more: bool,
    /// Whether a commit has lately been refused.
    pub fail_at_commit: bool,
}

impl Suspects {
    pub fn of(&self, key: Key) -> Option<Suspicion> {
        self.keys.get(&key).copied()
    }

    pub fn add(&mut self, key: Key, suspicion: Suspicion) {
        if self.keys.len() >= MOST_KEYS {
            self.keys.clear();
        }
        self.keys.insert(key, suspicion);
    }

    pub fn clear(&mut self, key: Key) {
        self.keys.remove(&key);
    }

    pub fn clear_all(&mut self, suspicion: Suspicion) {
        self.keys.retain(|_, other| *other != suspicion);
    }
}
