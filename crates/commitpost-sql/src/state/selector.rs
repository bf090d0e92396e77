//! The events that an operator asks about.

use commitpost_core::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Some of the events. Each part that is set narrows them. It is stored with a replay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Selector {
    pub ids: Vec<String>,
    pub key: Option<String>,
    pub aggregate_type: Option<String>,
    pub event_type: Option<String>,
    pub since: Option<Timestamp>,
    /// Exclusive.
    pub until: Option<Timestamp>,
}

impl Selector {
    pub fn selects(&self, event: &Event) -> bool {
        let fits = |wanted: &Option<String>, given: Option<&String>| {
            wanted.is_none() || wanted.as_ref() == given
        };
        (self.ids.is_empty() || self.ids.contains(&event.id))
            && fits(&self.key, event.subject.as_ref())
            && fits(&self.aggregate_type, event.aggregate_type.as_ref())
            && fits(&self.event_type, Some(&event.event_type))
            && event.time >= self.since
            && self.until.is_none_or(|until| event.time < Some(until))
    }
}
