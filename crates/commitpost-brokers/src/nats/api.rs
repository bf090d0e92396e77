//! The few JetStream requests that the sink and the source make.

use async_nats::RequestErrorKind;
use commitpost_core::{Fault, Finding, describe};
use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::connection::Connection;
use crate::link::step;

#[derive(Deserialize)]
pub struct Refusal {
    pub code: u16,
    #[serde(default)]
    pub err_code: u32,
    #[serde(default)]
    pub description: String,
}

#[derive(Deserialize)]
pub struct Stream {
    pub config: StreamConfig,
    pub state: StreamState,
}

#[derive(Deserialize)]
pub struct StreamConfig {
    pub name: String,
    pub retention: String,
    storage: String,
    discard: String,
    num_replicas: u32,
    max_msgs: i64,
    max_bytes: i64,
    max_age: i64,
    #[serde(default)]
    max_msgs_per_subject: i64,
    #[serde(default)]
    no_ack: bool,
}

#[derive(Deserialize)]
pub struct StreamState {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    consumer_count: u64,
}

#[derive(Deserialize)]
pub struct Consumer {
    pub config: ConsumerConfig,
    pub delivered: Sequences,
    pub ack_floor: Sequences,
    pub num_pending: u64,
    pub num_ack_pending: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConsumerConfig {
    pub filter_subject: String,
    pub filter_subjects: Vec<String>,
    pub deliver_subject: String,
    pub ack_policy: String,
    pub headers_only: bool,
}

#[derive(Deserialize)]
pub struct Sequences {
    pub consumer_seq: u64,
    pub stream_seq: u64,
}

/// A message read by its sequence number. Its headers and data are in Base64.
#[derive(Deserialize)]
pub struct Stored {
    pub subject: String,
    pub seq: u64,
    pub time: Timestamp,
    #[serde(default)]
    pub hdrs: String,
    #[serde(default)]
    pub data: String,
}

impl Connection {
    /// `None` when the stream, consumer or message does not exist.
    pub async fn call<T: DeserializeOwned>(
        &self,
        verb: &str,
        body: Value,
    ) -> Result<Option<T>, Fault> {
        #[derive(Deserialize)]
        struct Reply {
            error: Option<Refusal>,
        }
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let reply = self.request(format!("$JS.API.{verb}"), body).await?;
        let odd = |error| Fault::outage(format!("JetStream's answer to {verb} is odd: {error}"));
        match serde_json::from_slice::<Reply>(&reply).map_err(odd)?.error {
            None => serde_json::from_slice(&reply).map(Some).map_err(odd),
            Some(refusal) if refusal.code == 404 => Ok(None),
            Some(Refusal { description, .. }) => Err(Fault::outage(format!(
                "JetStream refused {verb}: {description}"
            ))),
        }
    }

    pub async fn request(&self, subject: String, body: String) -> Result<bytes::Bytes, Fault> {
        let reply = step(async {
            tokio::select! {
                biased;
                reply = self.client.request(subject, body.into()) => Ok(reply),
                fault = self.failure() => Err(fault),
            }
        });
        match reply.await? {
            Ok(message) => Ok(message.payload),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(Fault::outage(
                "JetStream does not answer. Start the server with -js, and enable it for this account",
            )),
            Err(error) => Err(Fault::outage(describe(&error))),
        }
    }

    /// The streams that store some of what `filter` matches.
    pub async fn streams_of(&self, filter: &str) -> Result<Vec<String>, Fault> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let names = self.call::<Names>("STREAM.NAMES", json!({"subject": filter}));
        Ok(names
            .await?
            .and_then(|names| names.streams)
            .unwrap_or_default())
    }

    pub async fn stream(&self, name: &str) -> Result<Stream, Fault> {
        let found = self
            .call(&format!("STREAM.INFO.{name}"), Value::Null)
            .await?;
        found.ok_or_else(|| Fault::outage(format!("the stream {name} was deleted")))
    }

    /// Makes a stream that keeps everything on disk, and returns its name.
    pub async fn create_stream(&self, filter: &str) -> Result<String, Fault> {
        let plain = |c: char| {
            if c.is_alphanumeric() || c == '-' {
                c
            } else {
                '_'
            }
        };
        let name: String = filter.chars().map(plain).collect();
        let config =
            json!({"name": name, "subjects": [filter], "storage": "file", "discard": "new"});
        self.call::<Stream>(&format!("STREAM.CREATE.{name}"), config)
            .await?;
        Ok(name)
    }

    pub async fn consumer(&self, stream: &str, name: &str) -> Result<Option<Consumer>, Fault> {
        self.call(&format!("CONSUMER.INFO.{stream}.{name}"), Value::Null)
            .await
    }

    /// The first message at or after `sequence` that `filter` matches.
    pub async fn next_stored(
        &self,
        stream: &str,
        filter: &str,
        sequence: u64,
    ) -> Result<Option<Stored>, Fault> {
        #[derive(Deserialize)]
        struct Found {
            message: Stored,
        }
        let query = json!({"seq": sequence, "next_by_subj": filter});
        let found = self
            .call::<Found>(&format!("STREAM.MSG.GET.{stream}"), query)
            .await?;
        Ok(found.map(|found| found.message))
    }

    /// What the streams of `filter` do with a message that they acknowledged.
    pub async fn durability(&self, filter: &str, create: bool) -> Result<Vec<Finding>, Fault> {
        let mut findings = Vec::new();
        for name in self.streams_of(filter).await? {
            findings.extend(self.stream(&name).await?.findings());
        }
        if findings.is_empty() {
            findings.push(match create {
                true => Finding::ok(format!("a stream for {filter} will be made on first use")),
                false => Finding::fail(no_stream(filter)),
            });
        }
        Ok(findings)
    }
}

pub fn no_stream(subject: &str) -> String {
    format!(
        "no JetStream stream stores the subject {subject}. Run `nats stream add --subjects \
         '{subject}'`, or set create = true"
    )
}

impl Stream {
    fn findings(&self) -> Vec<Finding> {
        let StreamConfig {
            name,
            storage,
            discard,
            num_replicas,
            ..
        } = &self.config;
        let config = &self.config;
        let mut findings = vec![Finding::ok(format!(
            "stream {name}: {storage} storage, {num_replicas} replica(s), discard policy {discard}"
        ))];
        let mut warn = |risk: bool, text: &str| {
            findings.extend(risk.then(|| Finding::warn(format!("stream {name} {text}"))));
        };
        warn(
            storage == "memory",
            "is in memory, so a restart empties it. Use file storage",
        );
        warn(
            storage != "memory" && *num_replicas < 2,
            "has one replica, and JetStream acknowledges before it syncs. Its sync interval is 2 \
             minutes unless the server says otherwise, which a client cannot see. Use 3 replicas, \
             or `sync_interval: always` (NATS 2.10 or later), or a power cut can lose events",
        );
        warn(
            config.max_msgs_per_subject > 0
                || (discard == "old" && (config.max_msgs > 0 || config.max_bytes > 0)),
            "drops its oldest messages at its limit, read or not. Set its discard policy to new, \
             with no limit per subject",
        );
        let age = format!(
            "drops messages after {} s, read or not",
            config.max_age / 1_000_000_000
        );
        warn(config.max_age > 0, &age);
        warn(
            config.retention == "interest" && self.state.consumer_count == 0,
            "has interest retention and no consumer, so it drops each message at once. Start the \
             consumer first",
        );
        if config.no_ack {
            let text = format!("stream {name} sends no acknowledgements. Turn its no_ack off");
            findings.push(Finding::fail(text));
        }
        findings
    }
}
