//! Publishes events. `routing` chooses their partitions and says when a write counts.
//!
//! An idempotent producer can still give up on one record and store the next, so a key has one
//! event in flight, and an event's second record waits for its first.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use commitpost_core::{
    Context, Encoded, Endpoint, Event, Expiry, Fault, Finding, Format, Journal, Limits, Message,
    Moves, Order, Outcome, Repartition, Report, Settings, Sink, Visitor,
};
use commitpost_formats::{Binding, Encoder};
use jiff::Timestamp;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{
    NAMING, TOPICS_REMEMBERED,
    client::{ClientRole, Connection, trouble},
    cluster::Cluster,
    inspect,
    producer::{Producer, SendResult},
    repartition, rights,
    routing::{Histories, KeyRouting, Routing, partition},
};
use crate::link::{Link, locked};

/// How long a topic's partition count is cached.
const FRESH: Duration = Duration::from_secs(5);

pub struct KafkaSink {
    connection: Connection,
    cluster: Cluster,
    encoder: Encoder,
    /// Absent when keys follow the topic's own count.
    routing: Option<Routing>,
    null_tombstones: bool,
    producer: Link<Producer>,
    /// Sends one record a batch. The broker refuses a batch whole, so only this finds the culprit.
    single: Link<Producer>,
    topics: Mutex<HashMap<String, CachedTopic>>,
}

#[derive(Clone, Copy)]
struct CachedTopic {
    at: Instant,
    /// `None` while the topic cannot be used.
    partitions: Option<i32>,
}

/// Where one call sends a topic's records.
#[derive(Clone, Copy)]
struct SendPlan {
    epoch: u32,
    /// The partition count that keys hash over. `actual` is the topic's own count.
    partitions: i32,
    actual: i32,
}

impl KafkaSink {
    pub fn new(url: &Endpoint, settings: &mut Settings, context: &Context) -> Result<Self, Fault> {
        let connection = Connection::new(url, settings, ClientRole::Sink)?;
        let pinned = settings.flag("pin_partitions")?.unwrap_or(true);
        Ok(Self {
            cluster: Cluster::new(connection.config.clone()),
            connection,
            encoder: Encoder::new(settings, Binding::Bytes, NAMING)?,
            routing: pinned.then(|| Routing::new(context)),
            null_tombstones: settings.flag("null_tombstones")?.unwrap_or(false),
            producer: Link::default(),
            single: Link::default(),
            topics: Mutex::default(),
        })
    }

    async fn attempt(&self, batch: Vec<Encoded<'_>>) -> Result<Vec<Outcome>, Fault> {
        let connect = async || Producer::new(&self.connection.config);
        let producer = self.producer.get(connect).await?;
        let before = self.histories().await?;
        let mut plans = HashMap::new();
        let mut outcomes = vec![Outcome::Durable; batch.len()];
        let mut encoded = Vec::with_capacity(batch.len());
        for (
            Encoded {
                event,
                mut messages,
            },
            outcome,
        ) in batch.into_iter().zip(&mut outcomes)
        {
            for message in &mut messages {
                if !plans.contains_key(&message.topic) {
                    let plan = self.plan(&producer, &before, &message.topic).await;
                    let plan = plan.inspect_err(|_| self.forget(&producer))?;
                    plans.insert(message.topic.clone(), plan);
                }
                if let Err(refusal) = address(message, &plans[&message.topic]) {
                    *outcome = refusal;
                }
            }
            if let [only] = &mut messages[..]
                && self.null_tombstones
                && event.tombstone
            {
                (only.body, only.content_type) = (None, None);
            }
            encoded.push(messages);
        }

        for round in 0..encoded.iter().map(Vec::len).max().unwrap_or(0) {
            let open = outcomes.iter_mut().zip(&encoded);
            let open = open.filter(|(outcome, _)| **outcome == Outcome::Durable);
            let open = open.filter_map(|(outcome, all)| Some((outcome, all.get(round)?)));
            let (slots, messages): (Vec<_>, Vec<_>) = open.unzip();
            let answers = self.publish(&producer, &messages).await?;
            for ((slot, message), answer) in slots.into_iter().zip(messages).zip(answers) {
                if let Err(code) = answer {
                    *slot = self.judge(&producer, message, code);
                }
            }
        }

        if let Some(routing) = &self.routing {
            let after = routing.read().await?;
            for (topic, plan) in &plans {
                let Ok(plan) = plan else { continue };
                let route = routing.route(&after, topic, plan.actual).await?;
                if !matches!(route, KeyRouting::Open { epoch, .. } if epoch == plan.epoch) {
                    for (outcome, messages) in outcomes.iter_mut().zip(&encoded) {
                        if messages.iter().any(|message| message.topic == *topic) {
                            *outcome = paused(topic);
                        }
                    }
                }
            }
        }
        Ok(outcomes)
    }

    async fn histories(&self) -> Result<Histories, Fault> {
        match &self.routing {
            Some(routing) => routing.read().await,
            None => Ok(Histories(HashMap::new())),
        }
    }

    /// Decides where a topic's records go. The inner error is the outcome for all of that topic's
    /// events.
    async fn plan(
        &self,
        producer: &Producer,
        seen: &Histories,
        topic: &str,
    ) -> Result<Result<SendPlan, Outcome>, Fault> {
        let known = locked(&self.topics).get(topic).copied();
        let fresh = known.filter(|known| known.at.elapsed() < FRESH);
        let least = seen.0.get(topic).map(|(moved, _)| moved.current.partitions);
        let fresh = fresh.and_then(|fresh| fresh.partitions);
        let actual = match fresh.filter(|&count| Some(count) >= least) {
            Some(actual) => actual,
            None => match self.look_up(producer, topic, known).await? {
                Ok(actual) => actual,
                Err(outcome) => return Ok(Err(outcome)),
            },
        };
        let (epoch, partitions) = match &self.routing {
            None => (0, actual),
            Some(routing) => match routing.route(seen, topic, actual).await? {
                KeyRouting::Open { epoch, partitions } => (epoch, partitions),
                KeyRouting::Paused => return Ok(Err(paused(topic))),
            },
        };
        if partitions > actual {
            let reason = inspect::mismatch(topic, partitions, actual);
            return Ok(Err(Outcome::unavailable(reason)));
        }
        if partitions < actual && known.and_then(|known| known.partitions) != Some(actual) {
            tracing::warn!("{}", inspect::mismatch(topic, partitions, actual));
        }
        Ok(Ok(SendPlan {
            epoch,
            partitions,
            actual,
        }))
    }

    async fn look_up(
        &self,
        producer: &Producer,
        topic: &str,
        known: Option<CachedTopic>,
    ) -> Result<Result<i32, Outcome>, Fault> {
        let mut found = producer.shape(topic).await?;
        // A topic that we or the broker just made takes a moment to appear.
        let mut expected = known.is_none();
        if found.is_err_and(|code| code == Code::UnknownTopicOrPartition) && self.connection.create
        {
            let code = Code::UnknownTopicOrPartition;
            if let Err(reason) = self.connection.make(&self.cluster, topic, code).await {
                return Ok(Err(Outcome::unavailable(reason)));
            }
            expected = true;
        }
        for _ in 0..if expected { 10 } else { 0 } {
            let (Err(Code::UnknownTopicOrPartition) | Err(Code::LeaderNotAvailable)) = found else {
                break;
            };
            tokio::time::sleep(Duration::from_millis(50)).await;
            found = producer.shape(topic).await?;
        }
        let mut topics = locked(&self.topics);
        if topics.len() >= TOPICS_REMEMBERED {
            topics.clear();
        }
        let seen = CachedTopic {
            at: Instant::now(),
            partitions: found.ok().map(|shape| shape.partitions),
        };
        topics.insert(topic.to_owned(), seen);
        Ok(match found {
            Ok(shape) => Ok(shape.partitions),
            Err(code @ Code::InvalidTopic) => Err(Outcome::Rejected(trouble(topic, code))),
            Err(code) => Err(Outcome::unavailable(trouble(topic, code))),
        })
    }

    async fn publish(
        &self,
        producer: &Producer,
        messages: &[&Message<'_>],
    ) -> Result<Vec<SendResult>, Fault> {
        let mut answers = producer.publish(messages).await;
        let suspects = answers.iter_mut().zip(messages.iter().copied());
        let suspects = suspects
            .filter(|(answer, message)| answer.is_err_and(|code| is_refusal(code, message)));
        let (slots, suspects): (Vec<_>, Vec<_>) = suspects.unzip();
        if !suspects.is_empty() {
            let connect = async || {
                let mut config = self.connection.config.clone();
                // With idempotence, each refusal would make the client start a new sequence, which
                // is slow.
                config.set("enable.idempotence", "false");
                Producer::new(config.set("batch.num.messages", "1"))
            };
            let single = self.single.get(connect).await?;
            for (slot, answer) in slots.into_iter().zip(single.publish(&suspects).await) {
                *slot = answer;
            }
        }
        Ok(answers)
    }

    fn judge(&self, producer: &Arc<Producer>, message: &Message<'_>, code: Code) -> Outcome {
        let topic = &message.topic;
        if is_refusal(code, message) {
            let size = message.bytes().len();
            return Outcome::Rejected(match code {
                Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => format!(
                    "its {size} bytes and its headers are too large for the Kafka topic {topic:?}. \
                     Raise the topic's max.message.bytes"
                ),
                Code::InvalidRecord if message.key.is_none() => {
                    format!(
                        "it has no key, which the Kafka topic {topic:?} needs if it is compacted"
                    )
                }
                Code::InvalidTimestamp => format!(
                    "its time is too far from now for the Kafka topic {topic:?}. Raise the topic's \
                     message.timestamp.after.max.ms or message.timestamp.before.max.ms"
                ),
                _ => trouble(topic, code),
            });
        }
        if producer.is_broken() || code == Code::MessageTimedOut {
            self.forget(producer);
        }
        // The next attempt asks about the topic first, which names the cause of a time-out.
        if let Some(seen) = locked(&self.topics).get_mut(topic) {
            seen.partitions = None;
        }
        Outcome::unavailable(match code {
            Code::MessageTimedOut | Code::Fatal | Code::PurgeQueue | Code::PurgeInflight => {
                producer.watch().explain(&code)
            }
            _ => trouble(topic, code),
        })
    }

    /// `topics` are those that events are known to go to. A template may name others too.
    async fn examine(&self, topics: &[String]) -> Result<Vec<Finding>, Fault> {
        let (connection, template) = (&self.connection, &self.encoder.topic);
        let (mut findings, existing) = inspect::findings(connection, &self.cluster, topics).await?;
        let mut possible = Vec::new();
        if template.fixed().is_none() {
            possible = self.cluster.topics().await?;
            possible.retain(|name| {
                template.may_give(name) && !name.starts_with("__") && !topics.contains(name)
            });
            if connection.create
                && let Ok(sample) = template.render(&Event::new("", "", "unknown"))
                && let Err(reason) = self
                    .cluster
                    .create(&sample, connection.partitions, true)
                    .await
            {
                let text = format!("`create` may fail for new topics. As a trial, {reason}");
                findings.push(Finding::warn(text));
            }
        }
        findings.extend(rights::to_write(&connection.config, &existing, &possible).await?);
        Ok(findings)
    }

    fn forget(&self, producer: &Arc<Producer>) {
        self.producer.discard(producer);
        self.single.reset();
    }
}

/// Fills in the partition. A record without a key goes wherever the client likes.
fn address(message: &mut Message<'_>, plan: &Result<SendPlan, Outcome>) -> Result<(), Outcome> {
    let plan = plan.clone()?;
    match (message.partition, &message.key) {
        (Some(chosen), _) if !(0..plan.actual).contains(&chosen) => {
            Err(Outcome::Rejected(format!(
                "it names partition {chosen}, and the Kafka topic {:?} has {}",
                message.topic, plan.actual
            )))
        }
        (None, Some(key)) => {
            message.partition = Some(partition(key, plan.partitions));
            Ok(())
        }
        (Some(_), _) | (None, None) => Ok(()),
    }
}

/// Whether the error blames some record of the batch.
fn is_refusal(code: Code, message: &Message<'_>) -> bool {
    match code {
        Code::MessageSizeTooLarge
        | Code::MessageBatchTooLarge
        | Code::InvalidRecord
        | Code::InvalidTopic => true,
        // Only a timestamp that the format chose can be the event's fault.
        Code::InvalidTimestamp => message.timestamp.is_some(),
        _ => false,
    }
}

fn paused(topic: &str) -> Outcome {
    Outcome::Unavailable {
        reason: format!(
            "topic {topic:?} is paused while its consumer groups drain the old routing. \
             `commitpost repartition` shows what it waits for, and --cancel ends the pause"
        ),
        retry_after: Some(Duration::from_millis(200)),
    }
}

#[async_trait]
impl Sink for KafkaSink {
    fn limits(&self) -> Limits {
        Limits {
            order: Order::OnePerKey,
            batch: 2048,
            concurrency: 4,
            deadline: Some(Duration::from_secs(30)),
        }
    }

    fn format(&self) -> Option<&dyn Format> {
        Some(&self.encoder)
    }

    async fn write(&self, batch: Vec<Encoded<'_>>) -> Vec<Outcome> {
        let count = batch.len();
        let all = |fault| vec![Outcome::unavailable(fault); count];
        self.attempt(batch).await.unwrap_or_else(all)
    }

    fn reset(&self) {
        self.producer.reset();
        self.single.reset();
    }

    async fn tend(&self) -> Result<(), Fault> {
        if let Some(routing) = &self.routing
            && let Err(fault) = repartition::advance(routing, &self.cluster, None).await
        {
            // Delivery goes on, or reports the same outage itself.
            tracing::debug!("moving to a new partition count: {fault}");
        }
        Ok(())
    }

    fn journal(&self) -> Option<&dyn Journal> {
        Some(self)
    }

    async fn inspect(&self) -> Vec<Finding> {
        let mut topics = Vec::from_iter(self.encoder.topic.fixed().map(str::to_owned));
        if let Some(routing) = self.routing.as_ref().filter(|_| topics.is_empty()) {
            // A state database that cannot be read has a finding of its own.
            let used = routing.all().await.unwrap_or_default();
            topics.extend(used.into_iter().map(|(topic, ..)| topic));
        }
        let failed = |fault| vec![Finding::fail(fault)];
        let mut findings = self.examine(&topics).await.unwrap_or_else(failed);
        if let Ok(report) = self.report().await
            && let Some(topics) = report.facts.get("routing").and_then(|all| all.as_array())
        {
            let notes = topics.iter().filter_map(|topic| topic["note"].as_str());
            findings.extend(notes.map(Finding::warn));
        }
        findings
    }

    async fn report(&self) -> Result<Report, Fault> {
        match &self.routing {
            Some(routing) => inspect::report(routing, &self.cluster).await,
            None => Ok(Report::default()),
        }
    }

    async fn repartition(&self, request: &Repartition) -> Result<Option<Moves>, Fault> {
        let Some(routing) = &self.routing else {
            return Ok(None);
        };
        let moves = repartition::carry_out(routing, &self.cluster, request);
        moves.await.map(Some)
    }
}

#[async_trait]
impl Journal for KafkaSink {
    fn topic(&self, event: Option<&Event>) -> Option<String> {
        self.encoder.topic_of(event)
    }

    async fn read(
        &self,
        topic: &str,
        since: Option<Timestamp>,
        visit: Visitor<'_>,
    ) -> Result<Option<Expiry>, Fault> {
        super::journal::read(&self.cluster, topic, since, self.encoder.decoder(), visit).await
    }
}
