//! What a sink knows of its topics. It looks them up and creates them many at a time.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use commitpost_core::{Fault, Outcome};
use futures_util::future::try_join_all;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{
    TOPICS_REMEMBERED,
    client::{Connection, trouble},
    cluster::Cluster,
    producer::Producer,
};
use crate::link::locked;

/// How long a topic's partition count is cached.
const FRESH: Duration = Duration::from_secs(5);

/// So many topics are asked about at once. For more, the list of all topics is read first.
pub const AT_ONCE: usize = 16;

/// So many are created in one request, which has one deadline.
const CREATED_AT_ONCE: usize = 250;

#[derive(Default)]
pub struct Topics(Mutex<HashMap<String, CachedTopic>>);

#[derive(Clone, Copy)]
struct CachedTopic {
    at: Instant,
    /// `None` while the topic cannot be used.
    partitions: Option<i32>,
}

/// A topic's partition count, and whether that is news.
#[derive(Clone, Copy)]
pub struct Size {
    pub partitions: i32,
    pub has_changed: bool,
}

/// The error is the outcome for all of the topic's events.
pub type Sizes<'a> = HashMap<&'a str, Result<Size, Outcome>>;

type Found<'a> = HashMap<&'a str, Result<i32, Code>>;

impl Topics {
    /// Each of `wanted` comes with the fewest partitions that it is known to have.
    pub async fn sizes<'a>(
        &self,
        wanted: Vec<(&'a str, Option<i32>)>,
        (connection, cluster): (&Connection, &Cluster),
        producer: &Producer,
    ) -> Result<Sizes<'a>, Fault> {
        let (mut sizes, mut stale, mut expected) = (Sizes::new(), Vec::new(), Vec::new());
        for (topic, least) in wanted {
            let known = locked(&self.0).get(topic).copied();
            let fresh = known.filter(|known| known.at.elapsed() < FRESH);
            match fresh.and_then(|fresh| fresh.partitions) {
                Some(partitions) if Some(partitions) >= least => {
                    let has_changed = false;
                    let size = Size {
                        partitions,
                        has_changed,
                    };
                    sizes.insert(topic, Ok(size));
                }
                _ => stale.push(topic),
            }
            expected.extend(known.is_none().then_some(topic));
        }
        let mut found = look_up(producer, &stale).await?;
        if connection.create {
            stale.retain(|topic| found[topic] == Err(Code::UnknownTopicOrPartition));
            for missing in stale.chunks(CREATED_AT_ONCE) {
                let made = cluster.create_all(missing, connection.partitions, false);
                let mut refused = made.await;
                for &topic in missing {
                    match refused.remove(topic) {
                        Some(reason) => {
                            found.remove(topic);
                            sizes.insert(topic, Err(Outcome::unavailable(reason)));
                        }
                        None => expected.push(topic),
                    }
                }
            }
        }
        // A topic that we or the broker just made takes a moment to appear.
        expected.sort_unstable();
        expected.dedup();
        for _ in 0..10 {
            use Code::{LeaderNotAvailable as NoLeader, UnknownTopicOrPartition as Unknown};
            expected.retain(|topic| matches!(found.get(topic), Some(Err(Unknown | NoLeader))));
            if expected.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
            found.extend(look_up(producer, &expected).await?);
        }
        let judged = found.into_iter();
        sizes.extend(judged.map(|(topic, found)| (topic, self.remember(topic, found))));
        Ok(sizes)
    }

    /// Makes the next attempt ask about the topic first, which names the cause of a time-out.
    pub fn doubt(&self, topic: &str) {
        if let Some(seen) = locked(&self.0).get_mut(topic) {
            seen.partitions = None;
        }
    }

    fn remember(&self, topic: &str, found: Result<i32, Code>) -> Result<Size, Outcome> {
        let mut topics = locked(&self.0);
        if topics.len() >= TOPICS_REMEMBERED {
            topics.clear();
        }
        let seen = CachedTopic {
            at: Instant::now(),
            partitions: found.ok(),
        };
        let before = topics.insert(topic.to_owned(), seen);
        match found {
            Ok(partitions) => Ok(Size {
                partitions,
                has_changed: before.and_then(|before| before.partitions) != Some(partitions),
            }),
            Err(code @ Code::InvalidTopic) => Err(Outcome::Rejected(trouble(topic, code))),
            Err(code) => Err(Outcome::unavailable(trouble(topic, code))),
        }
    }
}

async fn look_up<'a>(producer: &Producer, topics: &[&'a str]) -> Result<Found<'a>, Fault> {
    let listed = match topics.len() > AT_ONCE {
        true => producer.shapes().await?,
        false => HashMap::new(),
    };
    let (mut found, mut rest) = (Found::new(), Vec::new());
    for &topic in topics {
        match listed.get(topic) {
            Some(shape) => drop(found.insert(topic, Ok(shape.partitions))),
            None => rest.push(topic),
        }
    }
    // Only a request by name says why a topic is not listed, or has the broker create it.
    for some in rest.chunks(AT_ONCE) {
        let shapes = try_join_all(some.iter().map(|topic| producer.shape(topic))).await?;
        let counts = shapes.into_iter().map(|shape| Ok(shape?.partitions));
        found.extend(some.iter().copied().zip(counts));
    }
    Ok(found)
}
