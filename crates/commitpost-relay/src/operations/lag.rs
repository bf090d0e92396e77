//! What one sink has yet to get, beyond the source's backlog: its part of `status`.

use commitpost_core::{Event, Fault, counted, engine::LaggingKey};
use commitpost_sql::state::parking::{
    letters::{self, Counts, DeadLetter},
    spool::{self, SpooledKey},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Relays;
use crate::pipeline::Pipeline;

/// How many of a sink's lagging keys are named.
pub(crate) const NAMED_KEYS: usize = 5;

/// A key that lags, as a relay's note and `status --json` have it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeyLag {
    aggregate_type: Option<String>,
    key: String,
    /// Without those that are still unread in the source.
    events: u64,
    seconds: u64,
}

impl From<LaggingKey> for KeyLag {
    fn from(lagging: LaggingKey) -> Self {
        let first: &Event = &lagging.first;
        let short = |text: &String| text[..text.floor_char_boundary(256)].to_owned();
        let age = first.time.map(|time| Timestamp::now().duration_since(time));
        let age = age.and_then(|age| age.try_into().ok());
        Self {
            aggregate_type: first.aggregate_type.as_ref().map(short),
            key: short(first.key().unwrap_or(&first.id)),
            events: lagging.events as u64,
            seconds: lagging.waited.max(age.unwrap_or_default()).as_secs(),
        }
    }
}

impl From<SpooledKey> for KeyLag {
    fn from(stored: SpooledKey) -> Self {
        Self {
            aggregate_type: stored.aggregate_type,
            key: stored.key,
            events: stored.events,
            seconds: stored.age.as_secs(),
        }
    }
}

#[derive(Default)]
pub(super) struct SinkLag {
    counts: Counts,
    next_retry: Option<DeadLetter>,
    keys: Vec<KeyLag>,
    is_attended: bool,
}

impl SinkLag {
    pub async fn read(
        pipeline: &Pipeline,
        relays: &Relays,
        (sink, counts): (&str, Counts),
    ) -> Result<Self, Fault> {
        let (scope, mut lag) = (&pipeline.scope, Self::default());
        let notes = relays
            .live
            .iter()
            .flat_map(|(_, note)| note.lagging.get(sink));
        let mut keys = Vec::from_iter(notes.flatten().cloned());
        if counts.undelivered() > 0 {
            let read = |mut conn| async move {
                let (mut stored, mut next_retry) = (Vec::new(), None);
                if counts.spooled_events > 0 {
                    stored = spool::keys(&mut conn, scope, sink).await?;
                }
                if counts.held_keys > 0 {
                    stored.extend(letters::held_keys(&mut conn, scope, sink).await?);
                }
                if counts.waiting_retries > 0 {
                    next_retry = letters::next_retry(&mut conn, scope, sink).await?;
                }
                Ok((stored, next_retry))
            };
            let (stored, next_retry) = pipeline.state.with(read).await?;
            keys.extend(stored.into_iter().map(KeyLag::from));
            lag.next_retry = next_retry;
        }
        for key in keys {
            let is_it = |known: &&mut KeyLag| {
                (&known.aggregate_type, &known.key) == (&key.aggregate_type, &key.key)
            };
            match lag.keys.iter_mut().find(is_it) {
                Some(known) => {
                    known.events += key.events;
                    known.seconds = known.seconds.max(key.seconds);
                }
                None => lag.keys.push(key),
            }
        }
        lag.keys
            .sort_by_key(|key| std::cmp::Reverse((key.seconds, key.events)));
        lag.keys.truncate(NAMED_KEYS);
        (lag.counts, lag.is_attended) = (counts, !relays.live.is_empty());
        Ok(lag)
    }

    pub fn add_facts(&self, facts: &mut Map<String, Value>) {
        let counts = &self.counts;
        let mut add = |name: &str, value| facts.insert(name.to_owned(), value);
        add("dead_letters", json!(counts.dead_letters));
        add("held_events", json!(counts.held_events));
        add("held_keys", json!(counts.held_keys));
        add("waiting_retries", json!(counts.waiting_retries));
        add("spooled_events", json!(counts.spooled_events));
        if let Some(age) = counts.oldest_spooled {
            add("spooled_bytes", json!(counts.spooled_bytes));
            add("oldest_spooled_seconds", json!(age.as_secs_f64()));
        }
        if let Some(letter) = &self.next_retry {
            add("next_retry_at", json!(letter.retry_at));
            add("last_error", json!(letter.error));
        }
        if !self.keys.is_empty() {
            add("lagging_keys", json!(self.keys));
        }
    }

    pub fn problems(&self, pipeline: &Pipeline, sink: &str) -> Vec<String> {
        let (counts, mut problems) = (&self.counts, Vec::new());
        if counts.dead_letters > 0 {
            problems.push(format!(
                "sink {sink:?} has {} and {}. See `commitpost dead list`",
                counted(counts.dead_letters, "dead letter"),
                counted(counts.held_keys, "held key")
            ));
        }
        if let Some(letter) = &self.next_retry {
            problems.push(format!(
                "sink {sink:?} has {} waiting for a retry. The next is at {:.0}, after {}: {}. See \
                 `commitpost dead list`",
                counted(counts.waiting_retries, "event"),
                letter.retry_at.unwrap_or_default(),
                counted(letter.attempts, "attempt"),
                letter.error
            ));
        }
        let Some(age) = counts.oldest_spooled else {
            return problems;
        };
        let spooled = format!(
            "sink {sink:?} has {} in its spool, the oldest from {} s ago",
            counted(counts.spooled_events, "event"),
            age.as_secs()
        );
        let route = pipeline.routes.iter().find(|route| route.name == sink);
        if route.is_some_and(|route| counts.spooled_bytes as u64 >= route.isolation.max_spool) {
            problems.push(format!("{spooled}, and {FULL}"));
        } else if !self.is_attended && age > pipeline.max_unattended {
            problems.push(format!(
                "{spooled}, and no relay is running. Start `commitpost run`"
            ));
        } else if age > pipeline.max_lag {
            problems.push(format!(
                "{spooled}, which is past max_lag. Check the sink with `commitpost doctor`"
            ));
        }
        problems
    }
}

pub(crate) const FULL: &str = "its spool is full, so the pipeline waits and loses nothing. Bring the \
                               sink back, or raise max_spool and restart";
