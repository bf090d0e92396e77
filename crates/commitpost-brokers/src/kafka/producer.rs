//! Hands records to librdkafka in order, and collects the broker's answer to each.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use commitpost_core::{Fault, Message};
use rdkafka::{
    ClientConfig, ClientContext,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{
        BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig,
    },
};
use tokio::sync::Notify;

use super::{
    client::{LastError, unusable},
    cluster::{CAUSE_DELAY, TopicLayout, aside, shape},
};
use crate::link::locked;

pub type SendResult = Result<(), Code>;

pub struct Producer(Arc<BaseProducer<ProducerCallbacks>>);

struct ProducerCallbacks(LastError);

/// The answers to one call of [`Producer::publish`], and how many are outstanding.
struct PendingResults {
    all: Mutex<(Vec<SendResult>, usize)>,
    complete: Notify,
}

impl PendingResults {
    fn set(&self, index: usize, answer: SendResult) {
        let (answers, outstanding) = &mut *locked(&self.all);
        answers[index] = answer;
        *outstanding -= 1;
        if *outstanding == 0 {
            self.complete.notify_one();
        }
    }
}

impl Producer {
    pub fn new(config: &ClientConfig) -> Result<Self, Fault> {
        let client = config.create_with_context(ProducerCallbacks(LastError::default()));
        let client: Arc<BaseProducer<ProducerCallbacks>> = Arc::new(client.map_err(unusable)?);
        let polled = client.clone();
        // The thread keeps the last reference, because dropping a client blocks.
        std::thread::spawn(move || {
            while Arc::strong_count(&polled) > 1 {
                polled.poll(Duration::from_secs(1));
            }
        });
        Ok(Self(client))
    }

    pub fn watch(&self) -> &LastError {
        &self.0.context().0
    }

    /// Whether the client has had a fatal error.
    pub fn is_broken(&self) -> bool {
        self.0.client().fatal_error().is_some()
    }

    pub async fn shape(&self, topic: &str) -> Result<Result<TopicLayout, Code>, Fault> {
        let topic = topic.to_owned();
        let found = aside(self.0.clone(), move |client| shape(client.client(), &topic));
        match found.await {
            Ok(answer) => Ok(answer),
            Err(error) => {
                tokio::time::sleep(CAUSE_DELAY).await;
                Err(Fault::Outage(self.watch().explain(&error)))
            }
        }
    }

    /// Answers each message, in the order given.
    pub async fn publish(&self, messages: &[&Message<'_>]) -> Vec<SendResult> {
        if messages.is_empty() {
            return Vec::new();
        }
        let answers = Arc::new(PendingResults {
            all: Mutex::new((vec![Err(Code::Fail); messages.len()], messages.len())),
            complete: Notify::new(),
        });
        for (index, message) in messages.iter().enumerate() {
            // A full queue is waited out in place: a retry at the back would change the order.
            let refused = loop {
                let idle = self.0.in_flight_count() == 0;
                match self.enqueue(message, Box::new((answers.clone(), index))) {
                    Err(Code::QueueFull) if idle && self.0.in_flight_count() == 0 => {
                        break Err(Code::MessageSizeTooLarge);
                    }
                    Err(Code::QueueFull) => tokio::time::sleep(Duration::from_millis(1)).await,
                    other => break other,
                }
            };
            if refused.is_err() {
                answers.set(index, refused);
            }
        }
        answers.complete.notified().await;
        std::mem::take(&mut locked(&answers.all).0)
    }

    fn enqueue(
        &self,
        message: &Message<'_>,
        slot: Box<(Arc<PendingResults>, usize)>,
    ) -> SendResult {
        let content_type = message
            .content_type
            .as_deref()
            .map(|value| ("content-type", Some(value)));
        let own = message.headers.iter();
        let own = own.map(|(name, value)| (name.as_str(), value.as_deref()));
        let mut headers = OwnedHeaders::new_with_capacity(message.headers.len() + 1);
        for (key, value) in own.chain(content_type) {
            headers = headers.insert(Header { key, value });
        }
        // By default the time is that of sending: an old one lets retention delete it unread.
        let record: BaseRecord<'_, [u8], [u8], _> = BaseRecord {
            topic: &message.topic,
            partition: message.partition,
            payload: message.body.as_deref(),
            key: message.key.as_deref(),
            timestamp: message.timestamp,
            headers: Some(headers),
            delivery_opaque: slot,
        };
        self.0.send(record).map_err(|(error, _)| code(&error))
    }
}

impl Drop for Producer {
    /// Purges the queue. A newer client sends those records again, and old copies must not arrive
    /// after its own.
    fn drop(&mut self) {
        let queued = PurgeConfig::default().queue().inflight();
        self.0.purge(queued.non_blocking());
    }
}

fn code(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}

impl ClientContext for ProducerCallbacks {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.0.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for ProducerCallbacks {
    type DeliveryOpaque = Box<(Arc<PendingResults>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, slot: Self::DeliveryOpaque) {
        let answer = result.as_ref().map(drop).map_err(|(error, _)| code(error));
        slot.0.set(slot.1, answer);
    }
}
