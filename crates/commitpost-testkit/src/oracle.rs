//! Judges what a sink received against what the database committed.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use crate::{NatsMessage, Request};

/// An event whose transaction committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub id: String,
    pub key: String,
    pub version: u128,
}

/// An event as a sink received it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub id: String,
    /// Every attribute and the payload, in any form that a redelivery must repeat.
    pub content: String,
}

impl Delivery {
    /// From a binary-mode CloudEvent, whose attributes are the headers that start with `ce`.
    pub fn from_headers(headers: &BTreeMap<String, String>, payload: &[u8]) -> Self {
        let attributes: BTreeMap<_, _> = headers
            .iter()
            .map(|(name, value)| (name.to_ascii_lowercase().replace('_', "-"), value))
            .filter(|(name, _)| name.starts_with("ce-"))
            .collect();
        Self {
            id: attributes["ce-id"].clone(),
            content: format!("{attributes:?} {}", payload.escape_ascii()),
        }
    }
}

/// From a structured CloudEvent.
impl From<&Value> for Delivery {
    fn from(event: &Value) -> Self {
        Self {
            id: event["id"].as_str().expect("an event id").to_owned(),
            content: event.to_string(),
        }
    }
}

impl From<&Request> for Delivery {
    fn from(request: &Request) -> Self {
        Self::from_headers(&request.headers, &request.body)
    }
}

impl From<&NatsMessage> for Delivery {
    fn from(message: &NatsMessage) -> Self {
        Self::from_headers(&message.headers, &message.payload)
    }
}

/// The ids of the events that broke each promise.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Committed and never delivered.
    pub lost: Vec<String>,
    /// Delivered and never committed.
    pub phantom: Vec<String>,
    /// First delivered after a later version of its key.
    pub reordered: Vec<String>,
    /// Delivered again with other content.
    pub changed: Vec<String>,
    /// Deliveries beyond the first, which are allowed.
    pub duplicates: usize,
}

impl Verdict {
    #[track_caller]
    pub fn assert_clean(&self) {
        let faults = [
            ("lost", &self.lost),
            ("phantom", &self.phantom),
            ("reordered", &self.reordered),
            ("changed", &self.changed),
        ];
        let report: Vec<_> = faults
            .iter()
            .filter(|(_, ids)| !ids.is_empty())
            .map(|(kind, ids)| format!("{} {kind}, such as {}", ids.len(), ids[0]))
            .collect();
        assert!(report.is_empty(), "{}", report.join("; "));
    }
}

/// `delivered` is in the order in which the sink took the events.
pub fn judge(
    committed: &[Committed],
    delivered: impl IntoIterator<Item = impl Into<Delivery>>,
) -> Verdict {
    assert!(!committed.is_empty(), "nothing was committed");
    let by_id: HashMap<_, _> = committed.iter().map(|event| (&event.id, event)).collect();
    let versions: HashSet<_> = committed.iter().map(|e| (&e.key, e.version)).collect();
    assert_eq!(by_id.len(), committed.len(), "two events share an id");
    assert_eq!(versions.len(), by_id.len(), "two events share a version");

    let mut verdict = Verdict::default();
    let mut first_content = HashMap::new();
    let mut highest = HashMap::new();
    for Delivery { id, content } in delivered.into_iter().map(Into::into) {
        if let Some(first) = first_content.get(&id) {
            verdict.duplicates += 1;
            if *first != content {
                verdict.changed.push(id);
            }
            continue;
        }
        first_content.insert(id.clone(), content);
        let Some(event) = by_id.get(&id) else {
            verdict.phantom.push(id);
            continue;
        };
        let highest = highest.entry(&event.key).or_insert(event.version);
        if event.version < *highest {
            verdict.reordered.push(id);
        }
        *highest = event.version.max(*highest);
    }
    let ids = committed.iter().map(|event| event.id.clone());
    verdict.lost = ids.filter(|id| !first_content.contains_key(id)).collect();
    verdict
}
