//! The polled rows that are on their way, and the keys that have too many of them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use commitpost::sql::Value;
use commitpost_core::Position;

/// One key's share of the engine's buffer, so that a stuck key leaves room for the others.
const KEY_EVENTS: usize = 1024;
const KEY_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Flight {
    rows: HashMap<Position, Flying>,
    keys: HashMap<String, Load>,
    issued: u64,
}

struct Flying {
    id: Value,
    label: String,
    bytes: usize,
}

#[derive(Default)]
struct Load {
    events: usize,
    bytes: usize,
    /// From when the key used up its share until it is down to half of it.
    saturated: Option<Instant>,
}

impl Flight {
    /// Takes a row unless its key is saturated.
    pub fn admit(&mut self, id: Value, label: String, bytes: usize) -> Option<Position> {
        let load = self.keys.entry(label.clone()).or_default();
        if load.saturated.is_some() {
            return None;
        }
        load.events += 1;
        load.bytes += bytes;
        if load.events >= KEY_EVENTS || load.bytes >= KEY_BYTES {
            load.saturated = Some(Instant::now());
        }
        self.issued += 1;
        self.rows
            .insert(Position(self.issued), Flying { id, label, bytes });
        Some(Position(self.issued))
    }

    pub fn land(&mut self, position: Position) {
        let Some(row) = self.rows.remove(&position) else {
            return;
        };
        let Some(load) = self.keys.get_mut(&row.label) else {
            return;
        };
        load.events -= 1;
        load.bytes -= row.bytes;
        if load.events == 0 {
            self.keys.remove(&row.label);
        } else if load.events <= KEY_EVENTS / 2 && load.bytes <= KEY_BYTES / 2 {
            load.saturated = None;
        }
    }

    pub fn id(&self, position: Position) -> Option<Value> {
        self.rows.get(&position).map(|row| row.id.clone())
    }

    pub fn ids(&self) -> impl Iterator<Item = Value> {
        self.rows.values().map(|row| row.id.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The keys that have been saturated for at least `time`.
    pub fn saturated(&self, time: Duration) -> impl Iterator<Item = &String> {
        let stuck = move |load: &Load| load.saturated.is_some_and(|since| since.elapsed() >= time);
        self.keys
            .iter()
            .filter(move |(_, load)| stuck(load))
            .map(|(label, _)| label)
    }
}
