//! Keeps a key's first deliveries in order when its topic gains partitions.
//!
//! Keys hash over a stored count, not the topic's own. The count changes only with a new epoch,
//! which `repartition` records after it has paused the topic here, then read the end offsets, then
//! seen the consumer groups pass them. Any number of relays may write, and any may be frozen or
//! killed at any point, so nothing waits for a writer and nothing depends on a clock. Instead a
//! writer reads the routing before a send and again after the acknowledgement, and the write
//! *counts* only if both reads show the same open epoch. Otherwise the event is sent again.
//!
//! 1. A write that counts was acknowledged before the pause was stored, so it lies below the end
//!    offsets, and the groups have consumed it before the next epoch opens.
//! 2. A key's events in one write go out in order, under one routing. Its next write begins only
//!    after the last one counted, and the first read comes later still. So each event goes to the
//!    same partition behind its predecessor, or to a later epoch.
//! 3. By 1 and 2, every copy of an event, even a frozen writer's, is consumed after its
//!    predecessor. A write that did not count is at worst an early or late duplicate.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use commitpost_core::{Context, Fault, Store};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::link::locked;

/// A period in which a topic's keys were hashed over one partition count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    pub epoch: u32,
    pub parent: Option<u32>,
    pub partitions: i32,
    pub since: Timestamp,
    /// The consumer groups that had read all of the previous epoch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_by: Vec<String>,
}

/// A change of a topic's partition count that is under way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Tells this request from a cancelled one just like it, whose end offsets would be stale.
    pub requested: Timestamp,
    pub partitions: i32,
    pub groups: Vec<String>,
    pub paused: bool,
    /// What the groups must pass, by partition. Read anew once the topic is paused.
    pub ends: Option<Vec<i64>>,
}

/// A topic's epochs. It is stored only for a topic that `repartition` has touched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub earlier: Vec<Epoch>,
    pub current: Epoch,
    pub moving: Option<Move>,
}

/// Where a topic's keys go just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRouting {
    Open { epoch: u32, partitions: i32 },
    Paused,
}

/// Every topic's history as read at one moment, each with its stored text for a later
/// compare-and-swap.
pub struct Histories(pub HashMap<String, (History, String)>);

/// One sink's routing, in the pipeline's store.
pub struct Routing {
    store: Arc<dyn Store>,
    pins: String,
    histories: String,
    /// Caches each topic's first epoch, which never changes, so that a send costs one read whatever
    /// its number of topics.
    first: Mutex<HashMap<String, Epoch>>,
}

impl Routing {
    pub fn new(context: &Context) -> Self {
        Self {
            store: context.store.clone(),
            pins: format!("kafka/pin/{}/", context.name),
            histories: format!("kafka/epochs/{}/", context.name),
            first: Mutex::default(),
        }
    }

    pub async fn read(&self) -> Result<Histories, Fault> {
        let stored = self.under(&self.histories).await?.into_iter();
        let parsed = stored.map(|(topic, text)| Ok((topic, (parse(&text)?, text))));
        parsed.collect::<Result<_, _>>().map(Histories)
    }

    /// The route as of `seen`. A topic's first writer pins it to `actual` partitions.
    pub async fn route(
        &self,
        seen: &Histories,
        topic: &str,
        actual: i32,
    ) -> Result<KeyRouting, Fault> {
        let epoch = match seen.0.get(topic) {
            Some((history, _)) if history.moving.as_ref().is_some_and(|to| to.paused) => {
                return Ok(KeyRouting::Paused);
            }
            Some((history, _)) => history.current.clone(),
            None => self.pin(topic, actual).await?,
        };
        Ok(KeyRouting::Open {
            epoch: epoch.epoch,
            partitions: epoch.partitions,
        })
    }

    /// Every topic that the sink has written to, by name.
    pub async fn all(&self) -> Result<Vec<(String, History, Option<String>)>, Fault> {
        let mut moved = self.read().await?.0;
        let pins = self.under(&self.pins).await?.into_iter();
        pins.map(|(topic, pin)| match moved.remove(&topic) {
            Some((history, text)) => Ok((topic, history, Some(text))),
            None => {
                let history = History {
                    earlier: Vec::new(),
                    current: parse(&pin)?,
                    moving: None,
                };
                Ok((topic, history, None))
            }
        })
        .collect()
    }

    /// Stores `new` unless another process got there first.
    pub async fn swap(&self, topic: &str, old: Option<&str>, new: &History) -> Result<bool, Fault> {
        let name = format!("{}{topic}", self.histories);
        self.store.swap(&name, old, Some(&text(new))).await
    }

    async fn pin(&self, topic: &str, partitions: i32) -> Result<Epoch, Fault> {
        if let Some(known) = locked(&self.first).get(topic) {
            return Ok(known.clone());
        }
        let name = format!("{}{topic}", self.pins);
        let first: Epoch = loop {
            if let Some(stored) = self.store.get(&name).await? {
                break parse(&stored)?;
            }
            let first = Epoch {
                epoch: 1,
                parent: None,
                partitions,
                since: Timestamp::now(),
                drained_by: Vec::new(),
            };
            self.store.swap(&name, None, Some(&text(&first))).await?;
        };
        let mut known = locked(&self.first);
        if known.len() >= super::TOPICS_REMEMBERED {
            known.clear();
        }
        known.insert(topic.to_owned(), first.clone());
        Ok(first)
    }

    async fn under(&self, prefix: &str) -> Result<Vec<(String, String)>, Fault> {
        let values = self.store.list(prefix).await?.into_iter();
        // A topic has no slash, so a longer path belongs to a sink whose name begins like ours.
        let own = values.filter_map(|(name, value)| {
            let topic = name.strip_prefix(prefix)?;
            (!topic.contains('/')).then(|| (topic.to_owned(), value))
        });
        Ok(own.collect())
    }
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Fault> {
    serde_json::from_str(text).map_err(|error| {
        Fault::fatal(format!(
            "the stored Kafka routing cannot be read ({error}). If a newer commitpost wrote it, \
             run that version"
        ))
    })
}

fn text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("routing is plain data")
}

/// The partition that Kafka's Java client gives a key: MurmurHash2, made positive, modulo the count.
pub fn partition(key: &[u8], partitions: i32) -> i32 {
    const M: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(M);
        hash = hash.wrapping_mul(M) ^ (word ^ (word >> 24)).wrapping_mul(M);
    }
    if !tail.is_empty() {
        let mut word = [0; 4];
        word[..tail.len()].copy_from_slice(tail);
        hash = (hash ^ u32::from_le_bytes(word)).wrapping_mul(M);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(M);
    ((hash ^ (hash >> 15)) & 0x7fff_ffff) as i32 % partitions.max(1)
}
